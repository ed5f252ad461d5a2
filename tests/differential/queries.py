"""Random well-typed queries about `untidy.fleet`, with all that Prometheus 3.5.3 has of PromQL."""

from promlake.query.promql.functions import AGGREGATIONS, FUNCTIONS, QUERY_FUNCTIONS, ValueType
from promlake.query.promql.nodes import ARITHMETIC_OPERATORS, COMPARISON_OPERATORS, SET_OPERATORS
from tests.differential.untidy import END_MS, START_MS

_FLOAT_METRICS = (
    *("requests_total", "errors_total", "temperature") * 2,
    *('"power.watts"', "up", "sparse", "pod_memory_bytes", "latency_seconds_bucket"),
)
_HISTOGRAM_METRICS = ("rpc_seconds", "rpc_seconds", "size_bytes", "queue_seconds", "migrating")
_SEVERAL_METRICS = ('__name__=~"(requests|errors)_total"', '__name__=~"up|sparse|rpc_seconds"', 'gpu="1"')
_MATCHERS = (
    *('job="api"', 'job!="api"', 'instance=~"a.*|ü-10"', 'instance!~"(b:1|c:1)"', 'instance="b:1"'),
    *('code!="200"', 'gpu=~"0|"', 'missing=""', 'job=~"(?i)DB"', 'pod!~".+4"', 'instance=~".+"'),
)
_LABELS = (
    "job",
    "instance",
    "job",
    "instance",
    "code",
    "gpu",
    "le",
    "pod",
    "missing",
    "__name__",
    '"rack.name"',
)
_NUMBERS = ("0", "1", "2", "3", "0.5", "-1", "10", "50", "1e3", "-2.5", "1m")
_ODD_NUMBERS = ("NaN", "Inf", "-Inf", "1e308")
_FRACTIONS = ("0", "0.25", "0.5", "0.9", "0.99", "1", "0.5", "0.9", "-0.5", "1.5")
_RANGES = ("30s", "1m", "90s", "2m", "5m", "5m", "5m", "10m", "7m13s", "1h", "4m + 30s", "150")
_OFFSETS = ("1m", "5m", "-2m", "17s", "1ms", "-90s", "(2m * 2)")
_OPERATORS = sorted(ARITHMETIC_OPERATORS | COMPARISON_OPERATORS)
_HISTOGRAM_RANGE_FUNCTIONS = (
    *("rate", "rate", "rate", "increase", "delta", "irate", "idelta"),
    *("sum_over_time", "avg_over_time", "last_over_time"),
)
# Prometheus 3.5.3 lacks these.
NEWER_FUNCTIONS = {
    *("first_over_time", "ts_of_first_over_time", "histogram_quantiles", "min_of", "max_of", *QUERY_FUNCTIONS)
}
OLDER_FUNCTIONS = {name: function for name, function in FUNCTIONS.items() if name not in NEWER_FUNCTIONS}
_RANGE_FUNCTIONS = [
    name for name, function in OLDER_FUNCTIONS.items() if ValueType.MATRIX in function.arg_types
]
_HISTOGRAM_FUNCTIONS = [name for name in OLDER_FUNCTIONS if name.startswith("histogram_")]
_OTHER_FUNCTIONS = [
    name
    for name, function in OLDER_FUNCTIONS.items()
    if function.returns is ValueType.VECTOR and name not in (*_RANGE_FUNCTIONS, *_HISTOGRAM_FUNCTIONS)
]


class QueryMaker:
    """Each method gives the text of an expression at most `depth` operations deep."""

    def __init__(self, rng):
        self._rng = rng
        self._pick = rng.choice

    def query(self):
        make = self._pick([self.vector] * 16 + [self.histograms] * 3 + [self.scalar, self.matrix])
        return make(self._pick((1, 1, 2, 2, 3)))

    def vector(self, depth):
        if depth <= 0:
            return self._selector() + self._modifiers()
        makers = [self._range_call, self._aggregation, self._binary] * 3 + [self._call] * 4
        return self._pick([*makers, self._histogram_call, self._histogram_call, self._set_operation])(
            depth - 1
        )

    def histograms(self, depth):
        """A vector that mostly holds native histograms."""
        selector = self._selector(_HISTOGRAM_METRICS)
        match self._rng.randrange(8) if depth > 0 else None:
            case 0 | 1 | 2:
                return f"{self._pick(_HISTOGRAM_RANGE_FUNCTIONS)}({selector}[{self._pick(_RANGES)}])"
            case 3 | 4:
                return f"{self._pick(('sum', 'avg'))} {self._grouping()} ({self.histograms(depth - 1)})"
            case 5:
                return f"(({self.histograms(depth - 1)}) {self._pick('*/')} {self.scalar(0)})"
            case 6:
                op = self._pick(("+", "+", "-", "==", "!=", "!= bool"))
                return f"(({self.histograms(depth - 1)}) {op} {self.histograms(depth - 1)})"
            case 7:
                return f"{self._pick(_HISTOGRAM_RANGE_FUNCTIONS)}({selector}[5m:40s])"
        return selector + self._modifiers()

    def scalar(self, depth):
        match self._rng.randrange(8) if depth > 0 else None:
            case 0:
                return self._pick(("time()", "pi()", "(time() % 7)"))
            case 1:
                return f"scalar({self._pick(('max', 'count', 'min'))}({self.vector(depth - 1)}))"
            case 2:
                op = self._pick(_OPERATORS)
                op += " bool" * (op in COMPARISON_OPERATORS)
                return f"({self.scalar(depth - 1)} {op} {self.scalar(depth - 1)})"
        return self._pick(_ODD_NUMBERS if self._chance(0.05) else _NUMBERS)

    def matrix(self, depth):
        if depth <= 0 or self._chance(0.4):
            return f"{self._selector()}[{self._pick(_RANGES)}]{self._modifiers()}"
        length, step = self._pick(("2m", "5m", "10m", "333s")), self._pick(("", "15s", "1m", "47s"))
        return f"({self.vector(depth)})[{length}:{step}]{self._modifiers()}"

    def _chance(self, probability):
        return self._rng.random() < probability

    def _selector(self, metrics=None):
        metrics = metrics or self._pick([_FLOAT_METRICS] * 14 + [_HISTOGRAM_METRICS, _SEVERAL_METRICS])
        metric = self._pick(metrics)
        matchers = [self._pick(_MATCHERS)] if self._chance(0.3) else []
        if not metric.isidentifier():
            metric, matchers = "", [metric, *matchers]
        return f"{metric}{{{','.join(matchers)}}}" if matchers else metric

    def _modifiers(self):
        text = f" offset {self._pick(_OFFSETS)}" if self._chance(0.15) else ""
        if self._chance(0.08):
            text += f" @ {self._pick(('start()', 'end()', self._rng.randint(START_MS, END_MS) / 1000))}"
        return text

    def _grouping(self):
        labels = ", ".join(self._rng.sample(_LABELS, self._rng.randint(0, 3)))
        return self._pick(("", f"by ({labels})", f"by ({labels})", f"without ({labels})"))

    def _fraction(self):
        return self._pick(_FRACTIONS) if self._chance(0.9) else self._pick(("NaN", "(time() % 7 / 6)"))

    def _range_call(self, depth):
        name = self._pick(_RANGE_FUNCTIONS) if self._chance(0.8) else "rate"
        matrix = self.matrix(depth)
        match name:
            case "quantile_over_time":
                return f"{name}({self._fraction()}, {matrix})"
            case "predict_linear":
                return f"{name}({matrix}, {self.scalar(depth)})"
            case "double_exponential_smoothing":
                return f"{name}({matrix}, {self._pick(('0.3', '0.5', '0.9', '1'))}, 0.4)"
        return f"{name}({matrix})"

    def _histogram_call(self, depth):
        name = self._pick([*_HISTOGRAM_FUNCTIONS, *["histogram_quantile"] * 4, "histogram_fraction"])
        operand = self.histograms(depth + 1)
        if name in ("histogram_quantile", "histogram_fraction") and self._chance(0.5):
            buckets = self._selector(["latency_seconds_bucket"])
            rate = f"rate({buckets}[{self._pick(_RANGES)}])"
            operand = self._pick((buckets, rate, f"sum by (le, job) ({rate})", self.vector(depth)))
        if name == "histogram_quantile":
            return f"{name}({self._fraction()}, {operand})"
        if name == "histogram_fraction":
            lower, upper = self._pick(("-Inf", "-1", "0", "0.2")), self._pick(("0", "0.7", "4", "Inf"))
            return f"{name}({lower}, {upper}, {operand})"
        return f"{name}({operand})"

    def _call(self, depth):
        name = self._pick([*_OTHER_FUNCTIONS, "label_replace", "label_replace", "timestamp", "absent"])
        args = [self.vector(depth)]
        match name:
            case "label_replace":
                target = self._pick(("host", "host", "job", "code", "__name__", "a.b"))
                replacement = self._pick(("$1", "x${1}y$2", "", "fixed", "$name", "$1x$$"))
                pattern = self._pick(("(.*):(.*)", "(?P<name>.).*", ".*", "(a|b).+", ""))
                args += [f'"{text}"' for text in (target, replacement, "instance", pattern)]
            case "label_join":
                args += [f'"{text}"' for text in (self._pick(("both", "job")), "-", "job", "gpu", "instance")]
            case "sort_by_label" | "sort_by_label_desc":
                args += ['"instance"', '"pod"']
            case "info":
                args += self._pick(([], ['{version=~".+"}'], ['{version="v1"}']))
            case "vector":
                args = [self.scalar(depth + 1)]
            case _:
                args += [self.scalar(depth) for _ in FUNCTIONS[name].arg_types[1:]]
                if FUNCTIONS[name].variadic and self._chance(0.3):
                    args.pop()
        return f"{name}({', '.join(args)})"

    def _aggregation(self, depth):
        op = self._pick([*AGGREGATIONS, "sum", "sum", "avg"])
        parameter = ""
        match op:
            case "quantile" | "limit_ratio":
                parameter = f"{self._fraction()}, "
            case "topk" | "bottomk" | "limitk":
                parameter = f"{self._pick(('1', '2', '3', '2.7', '100', '0', '(time() % 7)'))}, "
            case "count_values":
                parameter = self._pick(('"value", ', '"job", '))
        operand = self.vector(depth)
        if op == "count_values" and depth > 0:
            # A label shows every digit, and the last ones of a computed value may differ.
            operand = f"round({operand})"
        return f"{op} {self._grouping()} ({parameter}{operand})"

    def _binary(self, depth):
        op = self._pick([*_OPERATORS, *"+-*/"])
        op += " bool" * (op in COMPARISON_OPERATORS and self._chance(0.4))
        left, right = self.vector(depth), self.vector(depth)
        target = "(job, instance)"
        match self._rng.randrange(10):
            case 0 | 1:
                right = self.scalar(depth)
            case 2:
                left = self.scalar(depth)
            case 3:
                selector = self._selector()
                left, right = selector, f"{selector} offset {self._pick(_OFFSETS[:-1])}"
            case 4:
                left, right = f"sum by {target} ({left})", f"max by {target} ({right})"
            case 5:
                op, right = f"{op} on {target} group_left ()", f"min by {target} ({right})"
            case 6:
                op, left = f"{op} on {target} group_right (version)", "target_info"
            case 7:
                op += self._pick(
                    (" ignoring (code, gpu, pod, le)", " on (job)", " ignoring (code) group_left ()")
                )
            case 8:
                return f"(-{left})"
        return f"(({left}) {op} ({right}))"

    def _set_operation(self, depth):
        matching = self._pick(("", "on (job, instance)", "on (instance)", "ignoring (code, gpu)", "on ()"))
        return f"({self.vector(depth)} {self._pick(sorted(SET_OPERATORS))} {matching} {self.vector(depth)})"

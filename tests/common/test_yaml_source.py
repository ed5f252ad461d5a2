import pytest

from promlake.common.yaml_source import ConfigError, load_yaml, parse_yaml

WIDE = "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(30))
DEEP = "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(2000))
MERGED = "a0: &a0 {k: v}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60))
LONG = f"a: &a {'x' * 100_000}\nb: [{'*a,' * 1000}]"
REFUSED = {
    "wide-aliases": (WIDE, "8: over 1,000,000 values"),
    "deep-aliases": (DEEP, "41: nested more than 40"),
    "merged-aliases": (MERGED, "once aliases are expanded"),
    "long-aliases": (LONG, "2: over .* or 64MiB"),
    "deep": ("[" * 1_000_000, "1: .*nest"),
    "no-break-space": ("a:\xa01\nb: 2", "2: .*no-break space"),
    "cycle": ("a: &a [*a]", "1: .*no complete &a"),
    "two-documents": ("a: 1\n---\nb: 2", "3: a second document"),
    "control": ("a: 1\nb: \x00", "2: .*control character"),
    "undecodable-flag": ("a: \udcff", "1: this is not UTF-8"),
    "repeated-key": ("a: 1\nb: 2\n'a': 3", "3: 'a' is given twice, also on line 1"),
    "merged-text": ("a: 1\nb: {<<: x}", "2: what follows << must be"),
    "two-merges": ("a: &a {x: 1}\nb: {<<: *a, <<: *a}", "2: '<<' is given twice"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_unreasonable_yaml_is_refused_with_its_line(case):
    text, message = REFUSED[case]
    with pytest.raises(ConfigError, match=f"^file:.*{message}"):
        parse_yaml(text, "file").plain()


def test_an_oversized_file_is_refused(tmp_path):
    (tmp_path / "big.yml").write_bytes(b"#" * (17 << 20))
    with pytest.raises(ConfigError, match="larger than 16MiB"):
        load_yaml(tmp_path / "big.yml")


def test_scalars_stay_text():
    assert parse_yaml("[yes, 1.10, 010, 2026-01-31, =, 'null', null, ~]", "file").plain() == [
        *("yes", "1.10", "010", "2026-01-31", "=", "null"),
        *(None, None),
    ]


def test_own_keys_win_over_merged_ones_and_the_first_merged_over_the_next():
    text = "a: &a {x: 1, y: 1}\nb: &b {<<: *a, y: 2, z: 2}\nc: {x: 3, <<: [*a, *b]}"
    assert parse_yaml(text, "file").plain()["c"] == {"x": "3", "y": "1", "z": "2"}


def test_an_alias_means_the_latest_anchor_of_its_name():
    assert parse_yaml("[&a 1, *a, &a 2, *a]", "file").plain() == ["1", "1", "2", "2"]

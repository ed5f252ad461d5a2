// Completion of PromQL: metrics and functions, label names, and label values.

import { get, request } from "./api.js";
import { isPlainName, quotedName, selectorOf } from "./format.js";

// Bounds what a keystroke can ask of the server.
const LOOKUP_LIMIT = 20000;
const STRING = /"(?:[^"\\]|\\.)*("|\\?$)|'(?:[^'\\]|\\.)*('|\\?$)|`[^`]*(`|$)/gs;

/** `getRange()` gives the start and end to look in. */
export function promqlCompleter(getRange, signal) {
  const cache = new Map();
  function cached(key, fetchIt) {
    if (!cache.has(key)) cache.set(key, fetchIt().catch((error) => (cache.delete(key), Promise.reject(error))));
    return cache.get(key);
  }
  function lookUp(endpoint, metric, label) {
    const { start, end } = getRange();
    const hours = { start: Math.floor(start / 3600) * 3600, end: Math.floor(end / 3600 + 1) * 3600 };
    const parameters = { label, "match[]": metric && selectorOf(metric), limit: LOOKUP_LIMIT, ...hours };
    const key = JSON.stringify([endpoint, parameters]);
    return cached(key, async () => (await get(endpoint, parameters, signal)).data);
  }
  const functions = () => cached("functions", async () => (await request("console/functions.json")).json());

  return async (text, cursor) => {
    const place = placeOf(text, cursor);
    if (!place) return null;
    const offer = (names, kind, insertOf) => names.map((name) => ({ text: name, kind, insert: insertOf(name) }));
    let items;
    if (place.label) {
      const values = await lookUp("console/values", place.metric, place.label);
      const escape = (value) => (place.isPattern ? value.replace(/[\\.+*?()|[\]{}^$]/g, "\\$&") : value);
      items = offer(values, "value", (value) => JSON.stringify(escape(value)).slice(1));
    } else if (place.wantsLabel) {
      const names = (await lookUp("labels", place.metric)).filter((name) => name !== "__name__");
      items = offer(names, "label", (name) => quotedName(name) + place.suffix);
    } else {
      const [metrics, known] = await Promise.all([lookUp("label/__name__/values"), functions()]);
      items = [...offer(known, "function", (name) => `${name}(`), ...offer(metrics, "metric", selectorOf)];
    }
    return { from: cursor - place.typed.length, to: cursor + place.rest, items: ranked(items, place.typed) };
  };
}

/** What is being typed at the cursor, or null if there is nothing to offer. */
function placeOf(text, cursor) {
  const [before, after] = [text.slice(0, cursor), text.slice(cursor)];
  let openString = null;
  // Strings are blanked, so that their contents are not taken for syntax.
  const code = before.replace(STRING, (string, double, single, raw) => {
    if ((double ?? single ?? raw) !== string[0]) openString = string;
    return " ".repeat(string.length);
  });
  const braces = /([\w:]*)\s*\{([^{}]*)$/.exec(code);
  const metric = braces && isPlainName(braces[1]) ? braces[1] : undefined;
  if (openString !== null) {
    const matcher = braces && openString[0] === '"' && /(\w+)\s*(=~|!~|!=|=)\s*$/.exec(code);
    if (!matcher) return null;
    const rest = /^[^"\s,}]*"/.exec(after)?.[0].length ?? 0;
    return { metric, label: matcher[1], isPattern: matcher[2].endsWith("~"), typed: openString.slice(1), rest };
  }
  const typed = /[\w:]*$/.exec(code)[0];
  const word = { typed, rest: /^[\w:]*/.exec(after)[0].length };
  if (braces) {
    const startsMatcher = /[{,]\s*\w*$/.test(before);
    const suffix = /^\w*\s*[=!]/.test(after) ? "" : '="';
    return startsMatcher ? { ...word, metric, wantsLabel: true, suffix } : null;
  }
  if (/\b(by|without|on|ignoring|group_left|group_right)\s*\([^()]*$/i.test(code)) {
    return { ...word, metric: /([a-zA-Z_][\w:]*)\s*[{[]/.exec(text)?.[1], wantsLabel: true, suffix: "" };
  }
  // After a finished operand comes an operator or a keyword, not a name.
  const isOperand = !/(\[[^\]]*|#.*|[)\]}]\s*[\w:]*)$/.test(code) && !/^(by|on|or|and|bool)$/.test(typed);
  return isOperand && isPlainName(typed) ? word : null;
}

function ranked(items, typed) {
  const wanted = typed.toLowerCase();
  const at = (item) => item.text.toLowerCase().indexOf(wanted);
  const rank = (item) => (item.text === typed ? 0 : at(item) === 0 ? 1 : 2);
  const found = items.filter((item) => at(item) >= 0).sort((a, b) => rank(a) - rank(b));
  return found.length === 1 && found[0].insert === typed ? [] : found;
}

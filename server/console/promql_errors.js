// A PromQL error, marked where it is and with what to do.

import { request } from "./api.js";
import { element, notice } from "./dom.js";

const PARSE_ERROR = /(\d+):(\d+): parse error: (.*)/s;
const ADVICE = [
  [/expected type range vector/, "This function needs a range. Put one after the selector, as in rate(x[5m])."],
  [/expected type instant vector.*got range vector/, "Take the range away, or put a function such as rate or avg_over_time around it."],
  [/invalid expression type "range vector"/, "A chart cannot show a range. Take the [range] away, put rate or avg_over_time around it, or choose Table."],
  [/invalid expression type "string"/, "A chart cannot show a text. Choose Table."],
  [/unclosed|unterminated|end of input/, "Something is left open. Close each bracket and quote, and finish the expression."],
  [/in label matching/, 'Write each matcher as name="value", with commas between them.'],
];
const OTHERWISE = "Check the marked place, and what comes just before it.";

export async function explained(error, query) {
  const [, line, column, reason = error.message] = PARSE_ERROR.exec(error.message) ?? [];
  const unknown = /unknown function with name "(\w+)"/.exec(reason)?.[1];
  const advice = unknown ? await nearestFunction(unknown) : ADVICE.find(([pattern]) => pattern.test(reason))?.[1];
  if (!line) return notice("error", [error.message, advice && `\n${advice}`]);
  return notice("error", [`A parse error: ${reason}\n`, marked(query, line, column), `\n${advice ?? OTHERWISE}`]);
}

/** The column counts bytes, from 1. */
function marked(query, line, column) {
  const text = query.split("\n")[line - 1] ?? "";
  const before = new TextDecoder().decode(new TextEncoder().encode(text).slice(0, column - 1));
  const [, token, after] = /^([\w:]+|.?)(.*)$/su.exec(text.slice(before.length));
  return element("span.marked", {}, before, element("mark", {}, token || " "), after);
}

async function nearestFunction(name) {
  const known = await (await request("console/functions.json")).json();
  const distances = known.map((other) => editDistance(name.toLowerCase(), other));
  const least = Math.min(...distances);
  return least <= 2 ? `Did you mean ${known[distances.indexOf(least)]}?` : "Press Ctrl+Space in the name to list the functions.";
}

function editDistance(a, b) {
  let above = Array.from({ length: b.length + 1 }, (_, j) => j);
  for (let i = 0; i < a.length; i++) {
    const row = [i + 1];
    for (let j = 0; j < b.length; j++) row.push(Math.min(row[j] + 1, above[j + 1] + 1, above[j] + (a[i] !== b[j])));
    above = row;
  }
  return above.at(-1);
}

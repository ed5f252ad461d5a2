// Calls to the server. Addresses are relative to the page, so that a proxy may add a prefix.

/** Throws an Error with the server's own message, and the HTTP `status`. */
export async function request(path, { parameters = {}, method = "GET", signal } = {}) {
  // Built from parts, because fetch refuses an address that holds a name and password.
  const url = new URL(path, location.origin + location.pathname);
  const form = new URLSearchParams(Object.entries(parameters).filter(([, value]) => value !== undefined));
  if (method === "GET") url.search = form;
  const response = await fetch(url, { method, body: method === "GET" ? undefined : form, signal }).catch(() => {
    throw new Error("The server did not answer. Check that it is running.");
  });
  if (response.ok) return response;
  const reply = await response.json().catch(() => ({}));
  const message = reply.error ?? `The server answered ${response.status} ${response.statusText}`;
  throw Object.assign(new Error(message), { status: response.status });
}

export async function get(endpoint, parameters, signal) {
  return (await request(`api/v1/${endpoint}`, { parameters, signal })).json();
}

/** Saves a response as a file. Returns what its headers say is missing from it. */
export async function save(response, fileName) {
  const href = URL.createObjectURL(await response.blob());
  Object.assign(document.createElement("a"), { href, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
  const gaps = ["Truncated", "Incomplete"].map((name) => response.headers.get(`X-Promlake-${name}`));
  return { warnings: gaps.filter(Boolean).map((text) => `In the download, ${text}`) };
}

export async function post(endpoint, parameters, signal) {
  return (await request(`api/v1/${endpoint}`, { parameters, method: "POST", signal })).json();
}

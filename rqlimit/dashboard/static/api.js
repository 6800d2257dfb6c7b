// Talking to the server. Every address is relative, so the page works under any path prefix.

const TOKEN = `rqlimit token ${location.pathname}`;
const PATIENCE_MS = 20_000;

export const rememberToken = (token) => sessionStorage.setItem(TOKEN, token);
export const hasToken = () => sessionStorage.getItem(TOKEN) !== null;

export const query = (fields) =>
  new URLSearchParams(Object.entries(fields).filter(([, value]) => value != null));

export const get = (path, fields = {}) =>
  call(`${path}?${query(fields)}`, { signal: AbortSignal.timeout(PATIENCE_MS) });

export const post = (path, body) => call(path, { method: "POST", body: JSON.stringify(body) });

async function call(path, options) {
  const headers = { "Content-Type": "application/json" };
  if (hasToken()) headers.Authorization = `Bearer ${sessionStorage.getItem(TOKEN)}`;
  const response = await fetch(`api/${path}`, { ...options, headers }).catch(() => {
    throw new Error("The dashboard's server does not answer.");
  });
  if (response.ok) return response.json();
  const { status } = response;
  const { error } = await response
    .json()
    .catch(() => ({ error: `The server answered with status ${status}.` }));
  throw Object.assign(new Error(error), { status });
}

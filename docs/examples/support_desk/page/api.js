// Requests to our server, and plain words for how they fail.

export const PAGE_SIZE = 20; // as in app.py
export const RETRY_MS = 2000;

export class Unreachable extends Error {
  message = "The desk cannot be reached.";
}

/** Like `fetch`, but a failure is an error whose message can be shown. */
export async function request(url, options) {
  const response = await fetch(url, options).catch((error) => {
    throw error.name === "AbortError" ? error : new Unreachable();
  });
  if (response.status >= 500) throw new Unreachable();
  if (!response.ok) throw new Error(await response.text());
  return response;
}

export async function get(url, before) {
  const query = before ? `?${new URLSearchParams({ before })}` : "";
  return (await request(url + query, { cache: "no-store" })).json();
}

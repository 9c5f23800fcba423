// One visit to a view: its address, its calls to the API, and the same calls as curl commands.

import { shellWord } from "./words.js";

/** @typedef {import("./documents").Problem} Problem */
/** @typedef {Record<string, string | string[] | null | undefined>} Parameters */

const TOKEN = "walback.token";

/** Stands for a request's target in a curl command, where the shell expands it. */
export const TARGET = "$WALBACK_TARGET";

export const token = {
  get: () => sessionStorage.getItem(TOKEN) ?? localStorage.getItem(TOKEN),
  /** @type {(value: string, lasting: boolean) => void} */
  set: (value, lasting) => (lasting ? localStorage : sessionStorage).setItem(TOKEN, value),
  forget: () => [sessionStorage, localStorage].forEach((storage) => storage.removeItem(TOKEN)),
};

export class Refusal extends Error {
  /** @param {Problem} problem */
  constructor(problem) {
    super(problem.title);
    this.problem = problem;
  }
}

/**
 * A path with a query. Empty parameters are left out.
 * @type {(path: string, parameters?: Parameters) => string}
 */
export function address(path, parameters = {}) {
  const pairs = Object.entries(parameters).flatMap(([name, given]) =>
    [given ?? []]
      .flat()
      .filter(Boolean)
      .map((value) => [name, value]),
  );
  const query = new URLSearchParams(pairs).toString().replaceAll("%3A", ":");
  return query ? `${path}?${query}` : path;
}

/** @type {(collection: string, id: string) => string} */
export const member = (collection, id) => `${collection}/${encodeURIComponent(id)}`;

/**
 * Relative to the page, so that it also works behind a proxy's prefix.
 * @type {(path: string) => string}
 */
const endpoint = (path) => new URL(`v1/${path}`, location.href).href;

/** @type {(method: string, path: string, options?: {body?: unknown, signal?: AbortSignal}) => Promise<any>} */
export async function call(method, path, { body, signal } = {}) {
  const headers = { Authorization: `Bearer ${token.get()}` };
  let reply;
  try {
    reply = await fetch(endpoint(path), { method, headers, signal, cache: "no-store", body: JSON.stringify(body) });
    const document = await reply.json();
    if (reply.ok) return document;
    throw new Refusal(document);
  } catch (error) {
    if (error instanceof Refusal || signal?.aborted) throw error;
    const detail = reply ? `it answered with status ${reply.status}` : String(error);
    throw new Refusal({
      code: "serve_unreachable",
      title: "walback does not answer",
      detail,
      hint: "check that `walback serve` is running",
    });
  }
}

export class Visit {
  /**
   * @param {string} hash
   * @param {AbortSignal} signal Aborts when the operator goes elsewhere.
   */
  constructor(hash, signal) {
    const [, path, query] = /^#?\/?([^?]*)\??(.*)$/s.exec(hash) ?? [];
    const [view, id = ""] = path.split("/");
    this.view = view || "timeline";
    this.id = new URLSearchParams(`id=${id}`).get("id") ?? "";
    this.query = new URLSearchParams(query);
    this.signal = signal;
    /** @type {string[]} */
    this.commands = [];
  }

  /**
   * Some of its own parameters, to pass on.
   * @type {(names?: string[]) => Record<string, string[]>}
   */
  pick(names = [...this.query.keys()]) {
    return Object.fromEntries(
      names.filter((name) => this.query.get(name)).map((name) => [name, this.query.getAll(name)]),
    );
  }

  /**
   * Its own address with some parameters changed.
   * @type {(changes: Parameters) => string}
   */
  link(changes) {
    const path = this.view === "timeline" ? "#/" : `#/${this.id ? member(this.view, this.id) : this.view}`;
    return address(path, { ...this.pick(), cursor: null, ...changes });
  }

  /**
   * Lists a call among the view's curl commands.
   * @type {(method: string, path: string, body?: unknown) => void}
   */
  mention(method, path, body = undefined) {
    const verb = method === "GET" || (method === "POST" && body) ? "" : ` -X ${method}`;
    const json = body ? shellWord(JSON.stringify(body)) : "";
    const data = json && ` -d ${json.replace(`"target":"${TARGET}"`, () => `"target":"'"${TARGET}"'"`)}`;
    this.commands.push(`curl -sS -H "Authorization: Bearer $WALBACK_TOKEN"${verb} ${shellWord(endpoint(path))}${data}`);
  }

  /** @type {(path: string, parameters?: Parameters) => Promise<any>} */
  get(path, parameters = {}) {
    this.mention("GET", address(path, parameters));
    return call("GET", address(path, parameters), { signal: this.signal });
  }
}

/**
 * Goes to an address, or loads it again if it is the current one.
 * @type {(hash: string) => void}
 */
export function go(hash) {
  if (new URL(hash, location.href).href === location.href) dispatchEvent(new HashChangeEvent("hashchange"));
  else location.hash = hash;
}

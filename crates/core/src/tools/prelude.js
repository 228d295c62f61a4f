(request, print, finish) => {
  const waiting = new Map();
  const show = (value) => typeof value === "string" ? value : value instanceof Error ? String(value) : JSON.stringify(value);
  const explain = (error) => {
    if (error === null) return "out of memory";
    // The engine puts two lines before the program.
    const line = /<input>:(\d+)/.exec(error?.stack)?.[1];
    return line ? `${error} (line ${line - 2})` : show(error) ?? "undefined";
  };

  // A number would round a 64-bit id, so such integers come as BigInt and go back exactly.
  const isRounded = (value) => Math.abs(value) > Number.MAX_SAFE_INTEGER;
  const exact = (_, value, { source }) => /^-?\d+$/.test(source) && isRounded(value) ? BigInt(source) : value;
  BigInt.prototype.toJSON = function () { return JSON.rawJSON(String(this)); };
  const unrounded = (_, value) => {
    if (typeof value !== "number" || !isRounded(value) || Math.abs(value) > 2 ** 64) return value;
    throw new RangeError(`${value} may have been rounded; write so large an integer as a BigInt, ending in n`);
  };

  const unhandled = new Map();
  globalThis.onrejection = (promise, error, isHandled) => isHandled ? unhandled.delete(promise) : unhandled.set(promise, error);
  const call = (name) => (args = {}) => new Promise((resolve, reject) => {
    waiting.set(request(String(name), JSON.stringify(args, unrounded)), { resolve, reject });
  });
  globalThis.tools = new Proxy({}, { get: (_, name) => name === "then" ? undefined : call(name) });
  const log = (...values) => print(values.map(show).join(" "));
  globalThis.console = { log, info: log, warn: log, error: log };
  return {
    start(code) {
      (async () => (async () => {}).constructor(code)())()
        .then((value) => finish(true, show(value) ?? ""))
        .catch((error) => finish(false, explain(error)));
    },
    end() {
      for (const error of unhandled.values()) return finish(false, explain(error));
    },
    settle(id, ok, text, isJson) {
      const { resolve, reject } = waiting.get(id);
      waiting.delete(id);
      if (!ok) return reject(new Error(text));
      try { resolve(isJson || /^\s*[\[{]/.test(text) ? JSON.parse(text, /\d{16}/.test(text) ? exact : undefined) : text); } catch { resolve(text); }
    },
  };
}

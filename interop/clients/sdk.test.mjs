// Drives the binary given as the argument with the real Qwen Code SDK.
import assert from "node:assert/strict";
import { createSdkMcpServer, query, tool } from "@qwen-code/sdk";
import { z } from "zod";

const pathToQwenExecutable = process.argv[2];
const prompts = new TransformStream();
const writer = prompts.writable.getWriter();
const asked = [];
const add = tool("add", "Adds", { a: z.number(), b: z.number() }, async ({ a, b }) => ({
  content: [{ type: "text", text: `sum ${a + b}` }],
}));
const session = query({
  prompt: prompts.readable,
  options: {
    pathToQwenExecutable,
    includePartialMessages: true,
    mcpServers: { hosted: createSdkMcpServer({ name: "hosted", tools: [add] }) },
    canUseTool: async (name, input) => {
      asked.push(name);
      return input.command.includes("yes")
        ? { behavior: "allow", updatedInput: input }
        : { behavior: "deny", message: "not today" };
    },
  },
});

async function turn(content, onMessage = () => {}) {
  writer.write({ type: "user", session_id: "", parent_tool_use_id: null, message: { role: "user", content } });
  for (;;) {
    const { value } = await session.next();
    onMessage(value);
    if (value.type === "result") return value;
  }
}

assert.equal((await turn('mcp__hosted__add {"a": 40, "b": 2}')).result, "sum 42");
assert.match((await turn('run_shell_command {"command": "echo yes"}')).result, /^yes/);
const denied = await turn('run_shell_command {"command": "echo no"}');
assert.match(denied.result, /not today/);
assert.equal(denied.permission_denials.length, 1);
assert.deepEqual(asked, ["run_shell_command", "run_shell_command"]);

const interrupted = await turn("stall", (message) => message.event?.delta && session.interrupt());
assert.equal(interrupted.subtype, "error_during_execution");

await session.setModel("another");
await session.setPermissionMode("yolo");
assert.equal((await session.mcpServerStatus()).status.hosted, "connected");
assert.ok((await session.supportedCommands()).commands.includes("compress"));
assert.match((await turn('run_shell_command {"command": "echo no"}')).result, /^no/);
await session.close();

async function once(options) {
  let last;
  for await (last of query({ prompt: "hello", options: { pathToQwenExecutable, ...options } }));
  return last;
}

const first = await once({
  model: "m",
  permissionMode: "auto-edit",
  systemPrompt: "Be brief.",
  maxSessionTurns: 5,
  maxToolCalls: 5,
  coreTools: ["read_file", "glob"],
  excludeTools: ["Bash(rm *)"],
  allowedTools: ["Read", "Edit"],
  authType: "openai",
  includeDirectories: [".."],
  allowedMcpServerNames: ["a", "b"],
  disabledSlashCommands: ["init"],
  proxy: "http://127.0.0.1:9",
});
assert.equal(first.result, "hello to you");
assert.equal((await once({ resume: first.session_id })).session_id, first.session_id);
assert.equal((await once({ resume: first.session_id, forkSession: true })).result, "hello to you");

for (const lacking of [{ sandbox: true }, { worktree: true }, { extensions: ["x"] }, { fallbackModel: ["x"] }]) {
  await assert.rejects(once(lacking), /qwen-rs does not have/);
}
console.log("all held");

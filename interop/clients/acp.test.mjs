// Plays an editor on the real ACP SDK, against the binary given as the argument.
import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { readFileSync } from "node:fs";
import { Readable, Writable } from "node:stream";
import { PROTOCOL_VERSION, client, ndJsonStream } from "@agentclientprotocol/sdk";

const cwd = process.cwd();
let updates = [];
let onUpdate = () => {};
const permissions = [];

async function withAgent(work) {
  const agent = spawn(process.argv[2], ["--acp"], { stdio: ["pipe", "pipe", "inherit"] });
  const exited = new Promise((resolve) => agent.on("exit", resolve));
  const result = await client({ name: "editor" })
    .onNotification("session/update", ({ params }) => {
      updates.push(params);
      onUpdate(params);
    })
    .onRequest("session/request_permission", ({ params }) => {
      permissions.push(params);
      return { outcome: { outcome: "selected", optionId: params.options[0].optionId } };
    })
    .connectWith(ndJsonStream(Writable.toWeb(agent.stdin), Readable.toWeb(agent.stdout)), async (editor) => {
      const hello = await editor.request("initialize", { protocolVersion: PROTOCOL_VERSION, clientCapabilities: {} });
      assert.equal(hello.protocolVersion, 1);
      return work(editor);
    });
  agent.stdin.end();
  assert.equal(await exited, 0);
  return result;
}

const said = (session, kind) =>
  updates
    .filter(({ sessionId, update }) => sessionId === session && update.sessionUpdate === kind)
    .map(({ update }) => update.content?.text ?? update.title);
const prompt = (editor, sessionId, text) => editor.request("session/prompt", { sessionId, prompt: [{ type: "text", text }] });
const sum = 'mcp__everything__get-sum {"a": 17, "b": 25}';

const saved = await withAgent(async (editor) => {
  const everything = { name: "everything", command: "mcp-server-everything", args: [], env: [] };
  const { sessionId: stalled } = await editor.request("session/new", { cwd, mcpServers: [] });
  const { sessionId: busy, modes } = await editor.request("session/new", { cwd, mcpServers: [everything] });
  assert.equal(modes.currentModeId, "default");

  const streaming = new Promise((resolve) => (onUpdate = ({ update }) => update.content?.text === "half" && resolve()));
  const stalling = prompt(editor, stalled, "stall");
  await streaming;
  assert.equal((await prompt(editor, busy, sum)).stopReason, "end_turn");
  await prompt(editor, busy, 'write_file {"file_path": "new.txt", "content": "made"}');
  await editor.notify("session/cancel", { sessionId: stalled });
  assert.equal((await stalling).stopReason, "cancelled");

  assert.match(said(busy, "agent_message_chunk")[0], /is 42/);
  assert.deepEqual(said(stalled, "agent_message_chunk"), ["half"]);
  assert.deepEqual(permissions.map(({ toolCall }) => toolCall.kind), ["other", "edit"]);
  assert.equal(permissions[1].toolCall.content[0].newText, "made");
  assert.equal(readFileSync("new.txt", "utf8"), "made");
  assert.ok(updates.some(({ update }) => update.availableCommands?.some(({ name }) => name === "args-prompt")));
  return busy;
});

updates = [];
await withAgent(async (editor) => {
  assert.equal((await editor.request("session/list", { cwd })).sessions.length, 2);
  await editor.request("session/load", { sessionId: saved, cwd, mcpServers: [] });
  assert.equal((await prompt(editor, saved, "hello")).stopReason, "end_turn");
  assert.equal(said(saved, "user_message_chunk")[0], sum);
  assert.equal(said(saved, "tool_call").length, 2);
});
console.log("all held");

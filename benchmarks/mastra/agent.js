// Mastra's streaming agent, which is durable if it is given a location. See ../actors.py for the protocol.

import { randomBytes } from "node:crypto";
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";

import { Agent } from "@mastra/core/agent";
import { createTool } from "@mastra/core/tools";
import { z } from "zod";

const { url, location, gadgets, hold = false, wire = "anthropic" } = JSON.parse(process.argv[2]);
const MAX_STEPS = 10_000;
const say = (fields) => process.stdout.write(`${JSON.stringify(fields)}\n`);
let calls = [];
let chunks = 0;

async function act(text) {
  say({ began: text });
  await sleep(hold && text.includes("slow") ? 3_600_000 : 100);
  return `did ${text}`;
}

const functions = {
  echo: async (text) => text,
  wait: (text) => sleep(Number(text) * 1000, text),
  fetch: async (text) => `${text} ${randomBytes(500).toString("hex")}`.slice(0, 1000),
  act,
  pay: act,
};

function tool(id) {
  return createTool({
    id,
    description: `The ${id} tool.`,
    inputSchema: z.object({ text: z.string() }),
    requireApproval: id === "pay",
    execute: ({ text }) => {
      calls.push(text);
      return functions[id](text);
    },
  });
}

async function model() {
  const settings = { baseURL: url, apiKey: "loopback-key-for-benchmarks" };
  if (wire === "anthropic") {
    return (await import("@ai-sdk/anthropic")).createAnthropic(settings)("claude-haiku-4-5");
  }
  return (await import("@ai-sdk/openai")).createOpenAI(settings).chat("gpt-4o");
}

// It keeps no run through a crash unless recovery is on.
async function durable(agent) {
  const { Mastra } = await import("@mastra/core");
  const { createDurableAgent } = await import("@mastra/core/agent/durable");
  const { LibSQLStore } = await import("@mastra/libsql");
  const assistant = createDurableAgent({ agent, maxSteps: MAX_STEPS });
  const storage = new LibSQLStore({ id: "store", url: `file:${location}` });
  new Mastra({ agents: { assistant }, storage, recovery: { durableAgents: "auto" }, logger: false });
  await storage.init();
  return assistant;
}

const tools = Object.fromEntries(gadgets.map((id) => [id, tool(id)]));
const plain = new Agent({ id: "assistant", name: "Assistant", instructions: "", model: await model(), tools });
const agent = location ? await durable(plain) : plain;

async function read(stream) {
  let text = "";
  for await (const chunk of (stream.output ?? stream).fullStream) {
    if (chunk.type === "error") throw chunk.payload.error;
    if (chunk.type === "text-delta") {
      text += chunk.payload.text;
      chunks += 1;
    }
  }
  return text;
}

const methods = {
  run: (runId, prompt) => agent.stream(prompt, { runId, maxSteps: MAX_STEPS, closeOnSuspend: true }),
  recover: (runId) => agent.recover(runId, { force: true }), // or it waits for the dead process's claim to lapse
  approve: (runId) => agent.resume(runId, { approved: true }),
};

say({ ready: true });
for await (const line of createInterface({ input: process.stdin })) {
  const [method, runs] = JSON.parse(line);
  [calls, chunks] = [[], 0];
  const [cpu, wall] = [process.cpuUsage(), performance.now()];
  const ends = await Promise.allSettled(runs.map(async (run) => read(await methods[method](...run))));
  const { user, system } = process.cpuUsage(cpu);
  say({
    cpu: (user + system) / 1e6,
    wall: (performance.now() - wall) / 1e3,
    calls,
    chunks,
    texts: ends.filter((end) => end.status === "fulfilled").map((end) => end.value),
    errors: ends.filter((end) => end.status === "rejected").map((end) => String(end.reason?.message)),
  });
}
process.exit(0);

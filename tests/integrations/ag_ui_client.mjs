// Drives the official client. Each line of input is one turn, and each line of output is what it then holds.
import { createRequire } from "node:module";
import { createInterface } from "node:readline";

const [nodeModules] = process.argv.slice(2);
const { HttpAgent } = createRequire(`${nodeModules}/`)("@ag-ui/client");

let agent;
for await (const line of createInterface({ input: process.stdin })) {
  const { url, say, add, messages: held, state: shared, after, ...parameters } = JSON.parse(line);
  if (held || !agent) agent = new HttpAgent({ url, threadId: "thread", initialMessages: held, initialState: shared });
  agent.headers = after ? { "Last-Event-ID": after } : {};
  if (say) agent.addMessage({ id: `user-${say}`, role: "user", content: say });
  if (add) agent.addMessage(add);
  const errors = [];
  let pending;
  const { result } = await agent.runAgent(
    { ...parameters, runId: "run" },
    {
      onRunErrorEvent: ({ event }) => void errors.push(event.code),
      onRunFinishedEvent: ({ pendingToolCallIds }) => void (pending = pendingToolCallIds),
    },
  );
  const { messages, state, pendingInterrupts } = agent;
  console.log(JSON.stringify({ messages, state, result, errors, pending, interrupts: pendingInterrupts }));
}

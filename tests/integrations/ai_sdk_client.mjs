// Drives the chat class behind `useChat`. Each line of input is an action, and each line of output what it then holds.
import { createRequire } from "node:module";
import { createInterface } from "node:readline";

const [nodeModules] = process.argv.slice(2);
const ai = createRequire(`${nodeModules}/`)("ai");

class Chat extends ai.AbstractChat {}

let chat, requests, errors, data, asked;
const idle = () => new Promise((resolve) => setTimeout(resolve, 5));
const isBusy = () => ["submitted", "streaming"].includes(chat.status);

function open(api, messages, body) {
  [requests, errors, data, asked] = [0, [], [], []];
  const state = {
    status: "ready",
    messages,
    pushMessage: (message) => state.messages.push(structuredClone(message)),
    popMessage: () => state.messages.pop(),
    replaceMessage: (index, message) => (state.messages[index] = structuredClone(message)),
    snapshot: structuredClone,
  };
  chat = new Chat({
    id: "a chat/1",
    state,
    transport: new ai.DefaultChatTransport({ api, body, fetch: (...given) => (requests++, fetch(...given)) }),
    onError: (error) => errors.push(error.message),
    onData: (part) => data.push(part),
    onToolCall: ({ toolCall }) => void asked.push(toolCall),
    sendAutomaticallyWhen: (held) =>
      ai.lastAssistantMessageIsCompleteWithApprovalResponses(held) || ai.lastAssistantMessageIsCompleteWithToolCalls(held),
  });
}

for await (const line of createInterface({ input: process.stdin })) {
  const { action, given, until } = JSON.parse(line);
  if (action === "load") {
    const response = await fetch(`${given.api}?id=${encodeURIComponent("a chat/1")}`);
    open(given.api, response.ok ? (await response.json()).messages : [], given.body);
  } else if (action) {
    const done = chat[action](given ?? undefined);
    if (!until) await done;
  }
  do await idle();
  while (until ? !JSON.stringify(chat.messages).includes(until) : isBusy());
  if (chat.messages.length) await ai.validateUIMessages({ messages: chat.messages });
  console.log(JSON.stringify({ messages: chat.messages, requests, errors: errors.splice(0), data, asked }));
}

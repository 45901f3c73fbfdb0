// What each AG-UI event does to a chat. Messages and turns have the shapes that `api.read` gives.

export function applyEvent(chat, event) {
  if (event.type === "CUSTOM") customHandlers[event.name]?.(chat, event.value, event.timestamp);
  else handlers[event.type]?.(chat, event);
}

const handlers = {
  RUN_STARTED({ turn }, { timestamp }) {
    // A run that is followed is sent again from its start.
    turn.writing = turn.writing.filter((span) => span.startedAt < timestamp);
    Object.assign(turn, { stopReason: null, error: null });
  },
  MESSAGES_SNAPSHOT(chat, { messages }) {
    chat.messages = messages;
  },
  STATE_SNAPSHOT(chat, { snapshot }) {
    chat.turn.output = snapshot?.output;
  },

  TEXT_MESSAGE_CONTENT: (chat, { messageId, delta }) => append(message(chat, messageId, "assistant"), delta),
  REASONING_MESSAGE_CONTENT: (chat, { messageId, delta }) =>
    append(message(chat, messageId, "reasoning"), delta),

  TOOL_CALL_START(chat, { toolCallId, toolCallName, parentMessageId, metadata }) {
    const parent = message(chat, parentMessageId, "assistant");
    const call = { id: toolCallId, function: { name: toolCallName, arguments: "" }, metadata, isOpen: true };
    parent.toolCalls = [...(parent.toolCalls ?? []).filter(({ id }) => id !== toolCallId), call];
  },
  TOOL_CALL_ARGS(chat, { toolCallId, delta }) {
    toolCall(chat, toolCallId).function.arguments += delta;
  },
  TOOL_CALL_END(chat, { toolCallId }) {
    toolCall(chat, toolCallId).isOpen = false;
  },
  TOOL_CALL_RESULT(chat, { messageId, toolCallId, content, metadata, timestamp }) {
    Object.assign(message(chat, messageId, "tool"), { toolCallId, content, metadata });
    Object.assign(timing(chat, toolCallId), { endedAt: timestamp, status: metadata.status });
  },

  RUN_FINISHED(chat, { outcome, metadata }) {
    chat.turns[chat.turns.length - 1] = metadata?.turn ?? chat.turn;
    chat.interrupts = outcome?.interrupts ?? [];
    chat.status = chat.interrupts.length ? "paused" : "idle";
  },
  RUN_ERROR(chat, event) {
    if (!event.metadata || event.metadata.turn.stopReason === "error") chat.problem = event.message;
    chat.status = "idle";
  },
};

const customHandlers = {
  writing({ turn }, { active }, timestamp) {
    for (const span of turn.writing) span.endedAt ??= timestamp;
    if (active) turn.writing.push({ startedAt: timestamp, endedAt: null });
  },
  gadget_start(chat, { toolCallId }, timestamp) {
    Object.assign(timing(chat, toolCallId), { startedAt: timestamp, endedAt: null, status: "running" });
  },
  gadget_progress(chat, { toolCallId, message }) {
    if (message) chat.progress.set(toolCallId, message);
  },
  citation(chat, source) {
    chat.turn.sources.push(source);
  },
};

function message(chat, id, role) {
  const known = chat.messages.findLast((each) => each.id === id);
  if (!known) chat.messages.push({ id, role, content: "" });
  return known ?? chat.messages.at(-1);
}

function append(message, delta) {
  message.content = (message.content ?? "") + delta;
}

function toolCall(chat, id) {
  const isIt = (call) => call.id === id;
  return chat.messages.findLast((each) => each.toolCalls?.some(isIt))?.toolCalls.find(isIt);
}

function timing(chat, toolCallId) {
  const { calls } = chat.turn;
  const known = calls.findLast((each) => each.toolCallId === toolCallId);
  if (!known) calls.push({ toolCallId, name: toolCall(chat, toolCallId)?.function.name });
  return known ?? calls.at(-1);
}

// One conversation, and what a person can do to it. The store is the truth: each run ends with a fresh read.

import * as api from "./api.js";
import { fileName, partsOf } from "./attachments.js";
import { applyEvent } from "./events.js";
import { redraw } from "./ui.js";

const FOLLOW = { forwardedProps: { follow: true } };
const absent = () => ({ status: "new", title: "", messages: [], turns: [], interrupts: [] });

export class Chat {
  status = "new"; // or running, paused, unfinished, idle
  title = "";
  messages = [];
  turns = [];
  interrupts = [];
  pendingToolCallIds = [];

  isStale = false; // a read failed, and must be tried again
  problem = "";
  progress = new Map(); // each call's latest report
  answers = new Map(); // for the open interrupts, until all have one
  unconfirmed = []; // sent, but not yet seen in the store
  attachments = [];
  editing = null; // the id of the message that the draft replaces
  #stream = null;
  #opening; // settles once the server has the run, which can only then be steered or stopped
  #changes = 0; // so that a slow read does not replace what is newer
  #draft;

  /** With no id, a new one. */
  constructor(id) {
    this.id = id ?? crypto.randomUUID().slice(-12); // short enough to type after --resume
    this.isLoaded = !id;
    this.#draft = sessionStorage.getItem(this.#draftKey) ?? "";
  }

  get turn() {
    return this.turns.at(-1);
  }

  get isStreaming() {
    return this.#stream !== null;
  }

  get draft() {
    return this.#draft;
  }

  set draft(text) {
    this.#draft = text;
    try {
      sessionStorage.setItem(this.#draftKey, text);
    } catch {
      sessionStorage.removeItem(this.#draftKey); // too long to keep over a reload
    }
  }

  get #draftKey() {
    return `draft:${this.isLoaded && this.status === "new" ? "new" : this.id}`;
  }

  /** Reads the chat, and follows its run if it has one. */
  async load({ follows = true } = {}) {
    const change = ++this.#changes;
    const stored = await api.read(this.id).catch((error) => (error.status === 404 ? absent() : null));
    if (change !== this.#changes) return;
    if (!stored) {
      Object.assign(this, { isStale: true, status: this.status === "running" ? "unfinished" : this.status });
      return redraw();
    }
    Object.assign(this, stored, { isLoaded: true, isStale: false });
    // To open an old chat must not set its calls going. Only the tab that was watching goes on unasked.
    const goesOn = this.status === "unfinished" && sessionStorage.getItem(`watching:${this.id}`);
    if (follows && (this.status === "running" || goesOn)) return this.follow();
    if (this.status !== "running") this.#settle();
    redraw();
  }

  follow() {
    return this.#run(FOLLOW);
  }

  /** Says something new, steers the run that is going, or replaces the message that is being edited. */
  async send(content) {
    const message = { id: this.editing ?? crypto.randomUUID(), role: "user", content };
    this.editing = null;
    this.unconfirmed.push(message);
    redraw();
    if (this.status !== "running") return this.#say(message);
    try {
      await this.#opening;
      await api.steer(this.id, message);
    } catch (error) {
      if (!this.unconfirmed.includes(message)) return; // it is back in the box already
      if (error.status === 409) return this.#say(message); // the run has just ended
      this.#report(error);
      this.#giveBack([message]);
    }
  }

  /** Asks again, in place of the latest reply. */
  retry() {
    const { id, content } = this.messages.find(({ id }) => id === this.turn.messageId);
    return this.#say({ id, role: "user", content });
  }

  edit({ id, content }) {
    Object.assign(this, { editing: id, draft: "", attachments: [] });
    this.#toDraft(content);
  }

  /** The run goes on once every interrupt has its answer. */
  answer(interrupt, payload) {
    this.answers.set(interrupt.id, payload);
    redraw();
    if (!this.interrupts.every(({ id }) => this.answers.has(id))) return;
    const resume = this.interrupts.map(({ id }) => ({
      interruptId: id,
      status: "resolved",
      payload: this.answers.get(id),
    }));
    this.answers.clear();
    return this.#run({ resume });
  }

  /** Gives the result of a gadget that has no `execute`. */
  giveResult(toolCallId, content) {
    return this.#run({ messages: [{ id: crypto.randomUUID(), role: "tool", toolCallId, content }] });
  }

  async stop() {
    sessionStorage.removeItem(`watching:${this.id}`);
    await this.#opening;
    await api.cancel(this.id).catch((error) => error.status === 409 || this.#report(error));
    if (!this.isStreaming) await this.load();
  }

  #say(message) {
    const { status, messages, turns, interrupts } = this;
    const resume = interrupts.map(({ id }) => ({ interruptId: id, status: "cancelled" }));
    const replaced = messages.findIndex(({ id }) => id === message.id);
    this.messages = [...(replaced < 0 ? messages : messages.slice(0, replaced)), message];
    this.turns = [
      ...turns.filter((turn) => turn.messageId !== message.id),
      { messageId: message.id, writing: [], calls: [], sources: [] },
    ];
    this.answers.clear();
    return this.#run({ messages: [message], ...(resume.length && { resume }) }, () => {
      Object.assign(this, { status, messages, turns, interrupts });
      if (!this.unconfirmed.includes(message)) return;
      this.editing = replaced < 0 ? null : message.id;
      this.#giveBack([message]);
    });
  }

  /** `onRefused` is called if the server began no run. */
  async #run(input, onRefused) {
    this.#stream?.abort();
    const stream = new AbortController();
    const { promise, resolve: opened } = Promise.withResolvers();
    this.#stream = stream;
    this.#opening = promise;
    this.#changes++;
    Object.assign(this, { status: "running", problem: "", interrupts: [], pendingToolCallIds: [] });
    sessionStorage.setItem(`watching:${this.id}`, "yes");
    redraw();
    let hasBegun = false;
    try {
      for await (const event of api.run(this.id, input, stream.signal)) {
        hasBegun = event.type !== "RUN_ERROR" || Boolean(event.metadata?.turn);
        opened();
        applyEvent(this, event);
        redraw();
      }
    } catch (error) {
      if (error instanceof api.Refusal) this.#report(error);
      else if (!stream.signal.aborted) console.warn("The stream broke off.", error);
    }
    stream.abort(); // in case it was an event that could not be applied
    opened();
    if (this.#stream !== stream) return;
    this.#stream = null;
    if (!hasBegun) onRefused?.();
    // Not followed again at once: a stream that keeps failing would spin. The next poll does it.
    await this.load({ follows: false });
    const goesOn = this.status === "running" || (this.status === "unfinished" && !this.problem);
    this.isStale ||= goesOn && !this.isStreaming;
  }

  #settle() {
    if (this.status !== "unfinished" || this.problem) sessionStorage.removeItem(`watching:${this.id}`);
    if (this.status === "unfinished") return; // the store keeps what steers it
    const stored = new Set(this.messages.map(({ id }) => id));
    this.#giveBack(this.unconfirmed.filter(({ id }) => !stored.has(id)));
    this.unconfirmed = [];
  }

  /** What the server did not take goes back into the box, so that nothing typed is lost. */
  #giveBack(messages) {
    for (const { content } of messages) this.#toDraft(content);
    this.unconfirmed = this.unconfirmed.filter((message) => !messages.includes(message));
  }

  #toDraft(content) {
    const parts = partsOf(content);
    const texts = parts.filter((part) => !fileName(part)).map((part) => part.text);
    this.draft = [this.draft, ...texts].filter(Boolean).join("\n\n");
    this.attachments.push(...parts.filter(fileName));
    redraw();
  }

  #report(error) {
    this.problem = error instanceof api.Refusal ? error.message : "The server cannot be reached.";
    redraw();
  }
}

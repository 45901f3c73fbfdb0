// The box that a person types in.

import { Attachment, fileName, partFromFile } from "./attachments.js";
import { isApproval } from "./requests.js";
import { html, Icon, IconButton, redraw } from "./ui.js";

export const focusComposer = () => document.getElementById("message")?.focus();

export async function attach(chat, files) {
  chat.problem = "";
  for (const file of [...files]) {
    try {
      chat.attachments.push(await partFromFile(file, chat.attachments));
    } catch (error) {
      chat.problem = error.message;
    }
    redraw();
  }
}

export function Composer({ chat, onSend }) {
  const isRunning = chat.status === "running";
  const isEmpty = () => !chat.draft.trim() && !chat.attachments.length;
  const question = chat.interrupts.find((each) => !isApproval(each) && !chat.answers.has(each.id));

  function submit(event) {
    event.preventDefault();
    if (isEmpty() || !chat.isLoaded) return;
    const { attachments, draft: text } = chat;
    clear();
    if (question && !attachments.length && !chat.editing) chat.answer(question, { answer: text });
    else if (!attachments.length) chat.send(text);
    else chat.send([...(text.trim() ? [{ type: "text", text }] : []), ...attachments]);
    onSend();
  }

  function clear() {
    Object.assign(chat, { draft: "", attachments: [] });
    document.getElementById("message").value = ""; // now, or a key before the next frame brings it back
    focusComposer();
    redraw();
  }

  function cancelEdit() {
    chat.editing = null;
    clear();
  }

  function onInput({ target }) {
    chat.draft = target.value;
    redraw();
  }

  function onKeyDown(event) {
    const hasKeyboard = matchMedia("(hover: hover)").matches; // on a phone, Enter makes a new line
    if (event.key === "Enter" && !event.shiftKey && !event.isComposing && hasKeyboard) submit(event);
    if (event.key === "Escape" && chat.editing) cancelEdit();
  }

  function onPaste(event) {
    // A spreadsheet puts a picture of its cells beside their text.
    if (!event.clipboardData.files.length || event.clipboardData.types.includes("text/plain")) return;
    event.preventDefault();
    attach(chat, event.clipboardData.files);
  }

  function onFiles({ target }) {
    attach(chat, target.files);
    target.value = "";
  }

  function removable(part) {
    const remove = () => {
      chat.attachments = chat.attachments.filter((each) => each !== part);
      redraw();
    };
    return html`<span class="removable">
      <${Attachment} part=${part} /><${IconButton} icon="close" label="Remove ${fileName(part)}" onClick=${remove} />
    </span>`;
  }

  return html`<form class="composer" onSubmit=${submit}>
    ${
      chat.editing &&
      html`<p class="editing">
        Editing. Later replies are replaced, but what their calls did stays done.
        <button type="button" class="quiet" onClick=${cancelEdit}>Cancel</button>
      </p>`
    }
    ${chat.attachments.length > 0 && html`<div class="attachments">${chat.attachments.map(removable)}</div>`}
    <div class="entry">
      <input type="file" id="files" multiple hidden onChange=${onFiles} />
      <${IconButton} icon="attach" label="Attach files" onClick=${() => document.getElementById("files").click()} />
      <textarea id="message" rows=${chat.draft.split("\n", 12).length} dir="auto" aria-label="Message"
        placeholder=${placeholder(chat, question)}
        value=${chat.draft} onInput=${onInput} onKeyDown=${onKeyDown} onPaste=${onPaste} />
      ${
        (isRunning || chat.status === "paused") &&
        html`<button type="button" class="round" title="Stop" aria-label="Stop" onClick=${() => chat.stop()}>
          <${Icon} name="stop" />
        </button>`
      }
      ${
        !(isRunning && isEmpty()) &&
        html`<button class="round primary" title="Send (Enter)" aria-label="Send" disabled=${isEmpty()}>
          <${Icon} name="send" />
        </button>`
      }
    </div>
  </form>`;
}

function placeholder(chat, question) {
  if (chat.status === "running") return "Steer it while it works";
  if (question) return "Answer the question";
  return chat.interrupts.length ? "A message denies what is waiting" : "Send a message";
}

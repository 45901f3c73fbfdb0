// What a paused run waits for: approvals, answers, and the results of gadgets that have no `execute`.

import { Diff, Value } from "./calls.js";
import { Markdown } from "./markdown.js";
import { html, redraw, visible } from "./ui.js";

export const isApproval = (interrupt) => interrupt.reason === "tool_call";

export function Requests({ chat, calls }) {
  const open = chat.interrupts.filter((each) => isApproval(each) && !chat.answers.has(each.id));
  const approveAll = () => {
    for (const interrupt of open) chat.answer(interrupt, { approved: true });
  };
  const cards = chat.interrupts.map((interrupt) => {
    const Card = isApproval(interrupt) ? Approval : Question;
    const call = calls.get(interrupt.toolCallId);
    return html`<${Card} key=${interrupt.id} chat=${chat} interrupt=${interrupt} call=${call} />`;
  });
  const results = chat.pendingToolCallIds.map(
    (id) => html`<${ResultRequest} key=${id} chat=${chat} call=${calls.get(id)} />`,
  );
  return html`${cards}${results}
    ${open.length > 1 && html`<button class="button all" onClick=${approveAll}>Approve all ${open.length}</button>`}`;
}

function Approval({ chat, interrupt }) {
  const { gadgetName, parameters, detail } = interrupt.metadata;
  const deny = (reason) => chat.answer(interrupt, { approved: false, ...(reason && { reason }) });
  const approve = () => chat.answer(interrupt, { approved: true });
  const answer = chat.answers.get(interrupt.id);
  return html`<section class="request" tabindex="-1" aria-label="Approve ${gadgetName}?">
    <h2>Allow <b>${gadgetName}</b>?</h2>
    ${detail?.warning && html`<p class="warning">${visible(detail.warning)}</p>`}
    <div class="proposal">
      ${detail?.diff ? html`<${Diff} text=${detail.diff} />` : html`<${Value} value=${parameters} />`}
    </div>
    ${
      answer
        ? html`<${Given} chat=${chat} interrupt=${interrupt} text=${answer.approved ? "Approved" : "Denied"} />`
        : html`<form onSubmit=${submitted(deny)}>
            <button type="button" class="button primary" onClick=${approve}>Approve</button>
            <button class="button">Deny</button>
            <input name="text" aria-label="Reason to deny" placeholder="Or say what to do instead" autocomplete="off" />
          </form>`
    }
  </section>`;
}

function Question({ chat, interrupt, call }) {
  const given = chat.answers.get(interrupt.id);
  const answer = (text) => chat.answer(interrupt, { answer: text });
  // Named, so that the form of an MCP server cannot pass for the model's own question.
  const asker = call?.function.name ?? "AskUser";
  return html`<section class="request" tabindex="-1" aria-label="Question">
    <h2>${asker === "AskUser" ? "A question for you" : html`<b>${asker}</b> asks`}</h2>
    <${Markdown} text=${interrupt.message} />
    ${
      given
        ? html`<${Given} chat=${chat} interrupt=${interrupt} text=${given.answer} />`
        : html`<${TextForm} label="Your answer" action="Answer" onText=${answer} />`
    }
  </section>`;
}

function ResultRequest({ chat, call }) {
  return html`<section class="request" tabindex="-1" aria-label="Result">
    <h2><b>${call.function.name}</b> waits for you to give its result</h2>
    <${TextForm} label="Its result" action="Give" onText=${(text) => chat.giveResult(call.id, text)} />
  </section>`;
}

function Given({ chat, interrupt, text }) {
  const change = () => {
    chat.answers.delete(interrupt.id);
    redraw();
  };
  return html`<div class="given"><span>${text}</span><button class="button" onClick=${change}>Change</button></div>`;
}

function TextForm({ label, action, onText }) {
  return html`<form onSubmit=${submitted(onText)}>
    <input name="text" aria-label=${label} placeholder=${label} autocomplete="off" required />
    <button class="button primary">${action}</button>
  </form>`;
}

function submitted(onText) {
  return (event) => {
    event.preventDefault();
    onText(event.target.elements.text.value.trim());
  };
}

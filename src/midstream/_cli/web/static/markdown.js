// A model's Markdown. Its HTML stays text, and a picture becomes a link.

import { CopyButton, html } from "./ui.js";
import MarkdownIt from "./vendor/markdown-it.js";
import { Component, createRef } from "./vendor/preact.js";
import "./vendor/purify.js";

const MAX_HIGHLIGHTED_CHARACTERS = 20_000;
const TAGS =
  "a blockquote br code em h1 h2 h3 h4 h5 h6 hr li ol p pre s span strong table tbody td th thead tr ul";
const SAFE = {
  ALLOWED_TAGS: TAGS.split(" "),
  ALLOWED_ATTR: ["class", "href", "rel", "start", "target", "title"],
  ADD_URI_SAFE_ATTR: ["rel", "start", "target"],
  ALLOWED_URI_REGEXP: /^(https?:\/\/|mailto:)/i,
  RETURN_DOM_FRAGMENT: true,
};

const parser = new MarkdownIt({ html: false, linkify: true, breaks: true });
parser.linkify.set({ fuzzyLink: false }); // setup.py is no web site
const { escapeHtml } = parser.utils;

function openLink(token, attribute) {
  const url = escapeHtml(token.attrGet(attribute));
  return `<a href="${url}" title="${url}" target="_blank" rel="noopener noreferrer">`;
}

// The Content-Security-Policy allows no style attribute, which is how a column's alignment is written.
function openCell(tokens, index) {
  const side = tokens[index].attrGet("style")?.split(":")[1] ?? "left";
  return `<${tokens[index].tag} class="${side}">`;
}

Object.assign(parser.renderer.rules, {
  link_open: (tokens, index) => openLink(tokens[index], "href"),
  image: (tokens, index) =>
    `${openLink(tokens[index], "src")}Picture: ${escapeHtml(tokens[index].content || "no title")}</a>`,
  th_open: openCell,
  td_open: openCell,
});

/** Drawn a block at a time, so that a selection in an earlier one lasts while the text grows. */
export class Markdown extends Component {
  shouldComponentUpdate({ text }) {
    return text !== this.props.text;
  }

  render({ text }) {
    const blocks = [];
    for (const token of parser.parse(text, {})) {
      if (token.level === 0 && token.nesting >= 0) blocks.push([]);
      blocks.at(-1).push(token);
    }
    return html`<div class="markdown">${blocks.map(drawBlock)}</div>`;
  }
}

function drawBlock(tokens) {
  const [{ type, info, content }] = tokens;
  if (type === "fence") return html`<${Code} language=${info.trim().split(/\s/)[0]} code=${content} />`;
  return html`<${Sanitized} tag="div" markup=${parser.renderer.render(tokens, parser.options, {})} />`;
}

/** The only place where a string becomes markup. */
class Sanitized extends Component {
  element = createRef();

  shouldComponentUpdate({ markup }) {
    return markup !== this.props.markup;
  }

  componentDidMount() {
    this.componentDidUpdate();
  }

  componentDidUpdate() {
    this.element.current.replaceChildren(globalThis.DOMPurify.sanitize(this.props.markup, SAFE));
  }

  render({ tag }) {
    return html`<${tag} ref=${this.element} dir="auto" />`;
  }
}

let highlighter;

class Code extends Component {
  shouldComponentUpdate({ code, language }) {
    return code !== this.props.code || language !== this.props.language;
  }

  async componentDidMount() {
    if (highlighter) return;
    highlighter = (await import("./vendor/highlight.js")).default;
    this.forceUpdate();
  }

  render({ language, code }) {
    const isColored = code.length <= MAX_HIGHLIGHTED_CHARACTERS && highlighter?.getLanguage(language);
    const markup = isColored && highlighter.highlight(code, { language }).value;
    return html`<div class="code">
      <div class="code-head"><span>${language}</span><${CopyButton} label="Copy code" text=${code} /></div>
      <pre>${markup ? html`<${Sanitized} tag="code" markup=${markup} />` : code}</pre>
    </div>`;
  }
}

// Files as the parts of a message: pictures, PDFs, and text.

import * as api from "./api.js";
import { html, Icon, Link } from "./ui.js";
import { Component } from "./vendor/preact.js";

const MAX_BYTES = 32_000_000;
const PICTURE = /^image\/(png|jpeg|gif|webp)$/;
const TEXT_FILE = /^\s*<file name="([^"\n]+)">\n/;

export const partsOf = (content) =>
  typeof content === "string" ? [{ type: "text", text: content }] : (content ?? []);

/** Undefined for a part that is plain text. */
export function fileName(part) {
  if (part.type === "text") return TEXT_FILE.exec(part.text)?.[1];
  return part.metadata?.filename || (part.type === "image" ? "Picture" : "Document");
}

export function textOf(content) {
  const plain = partsOf(content).filter((part) => !fileName(part));
  return plain.map((part) => part.text).join("\n\n");
}

/** The store takes a title from all the text of a first message, which includes that of its files. */
export const withoutFiles = (title) => title.split("<file name=")[0].trim() || title.split('"')[1] || "";

/** `others` are the parts that the message already has. Throws an error that a person can read. */
export async function partFromFile(file, others) {
  const sizes = others.map(({ text, source }) => text?.length ?? source.value.length * 0.75);
  if (sizes.reduce((sum, size) => sum + size, file.size) > MAX_BYTES) {
    throw new Error(`${file.name} does not fit: a message can have 32 MB of files.`);
  }
  const type = PICTURE.test(file.type) ? "image" : file.type === "application/pdf" && "document";
  if (type) {
    const url = await read(file, "readAsDataURL");
    const source = { type: "data", value: url.slice(url.indexOf(",") + 1), mimeType: file.type };
    return { type, source, metadata: { filename: file.name } };
  }
  const text = await read(file, "readAsText");
  if (text.includes("\0") || text.includes("\ufffd")) {
    throw new Error(`${file.name} cannot be attached. Give a PNG, JPEG, GIF, WebP, PDF, or text in UTF-8.`);
  }
  return { type: "text", text: `\n\n<file name="${file.name.replace(/["\n]/g, "_")}">\n${text}\n</file>` };
}

function read(file, method) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read. Attach files, and not a folder.`));
    reader[method](file);
  });
}

export function Attachments({ content }) {
  const files = partsOf(content).filter(fileName);
  if (!files.length) return null;
  return html`<div class="attachments">${files.map((part) => html`<${Attachment} part=${part} />`)}</div>`;
}

export function Attachment({ part }) {
  const { type, source } = part;
  const name = fileName(part);
  const chip = html`<span class="chip"><${Icon} name="file" /><span>${name}</span></span>`;
  // To load a picture from elsewhere would tell its host whatever a model has put in the URL.
  if (source?.type === "url" && !api.isStored(source.value)) {
    return html`<${Link} url=${source.value}>${chip}<//>`;
  }
  return type === "image" ? html`<${Picture} key=${source.value} source=${source} name=${name} />` : chip;
}

class Picture extends Component {
  async componentDidMount() {
    const { type, value, mimeType } = this.props.source;
    if (type === "data") return this.setState({ url: `data:${mimeType};base64,${value}` });
    const blob = await api.media(value).catch(() => null);
    if (blob) this.setState({ url: URL.createObjectURL(blob) });
  }

  componentWillUnmount() {
    URL.revokeObjectURL(this.state.url);
  }

  render({ name }, { url }) {
    return html`<img class="picture" src=${url} alt=${name} title=${name} />`;
  }
}

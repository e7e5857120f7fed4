// Text from users, models and tools, of any length.
import { count } from "../lib/format.js";
import { classes, html, useMemo, useState } from "../lib/ui.js";
import MarkdownIt from "../vendor/markdown-it.js";
import { Button } from "./basics.js";
import { saveBlob } from "./file.js";

const FIRST_CHARACTERS = 20_000;
const MORE_CHARACTERS = 100_000;

const markdown = new MarkdownIt({ html: false, linkify: false, breaks: true });
markdown.validateLink = (url) => /^(https?:\/\/|mailto:)/i.test(url);
const TAGS = new Set("p h1 h2 h3 h4 h5 h6 ul ol li blockquote table thead tbody tr th td strong em s a".split(" "));

const link = (url, children) =>
  html`<a href=${url} title=${url} target="_blank" rel="noopener noreferrer">${children}</a>`;

function leaf(token) {
  if (token.type === "inline") return elements(token.children);
  // Fetching an image would send whatever a model put in its address, with no click from anyone.
  if (token.type === "image") return link(token.attrGet("src"), `[image: ${token.content || "untitled"}]`);
  if (token.type === "code_inline") return html`<code>${token.content}</code>`;
  if (token.tag === "code") return html`<pre tabindex="0"><code>${token.content}</code></pre>`;
  if (token.tag === "br") return html`<br />`;
  return token.tag === "hr" ? html`<hr />` : token.content;
}

function branch(token, children) {
  if (token.hidden || !TAGS.has(token.tag)) return children;
  if (token.tag === "a") return link(token.attrGet("href"), children);
  if (token.tag === "ol") return html`<ol start=${token.attrGet("start") ?? 1}>${children}</ol>`;
  return html`<${token.tag} data-align=${token.attrGet("style")}>${children}<//>`;
}

/** Elements are built from the parser's tokens, so no string is ever read as HTML. */
function elements(tokens) {
  const open = [{ children: [] }];
  for (const token of tokens) {
    if (token.nesting > 0) open.push({ token, children: [] });
    else {
      const closed = token.nesting < 0 && open.pop();
      open.at(-1).children.push(closed ? branch(closed.token, closed.children) : leaf(token));
    }
  }
  return open[0].children;
}

/** Long text is shown from its start a part at a time, or by its end while it is `live`. */
export function Text({ text, rich, live, class: extra }) {
  const [most, setMost] = useState(FIRST_CHARACTERS);
  const long = text.length > most;
  const part = live && long ? text.slice(-most) : text.slice(0, most);
  const formatted = rich && !(live && long) && most === FIRST_CHARACTERS;
  const content = useMemo(() => (formatted ? elements(markdown.parse(part, {})) : part), [part, formatted]);
  return html`<div class=${classes(formatted ? "markdown" : "plain", live && "live", extra)}>${content}</div>
    ${long &&
    html`<div class="more">
      <span>${live ? "The last" : "The first"} ${count(most)} of ${count(text.length)} characters</span>
      ${!live && html`<${Button} kind="small" onClick=${() => setMost(most + MORE_CHARACTERS)}>Show more<//>`}
      <${Button} kind="small" icon="download" onClick=${() => saveBlob(new Blob([text]), "text.txt")}>Download all<//>
    </div>`}`;
}

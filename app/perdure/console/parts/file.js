// Stored files. They need the token, so they are fetched and then handed to the browser as blobs.
import { api } from "../lib/api.js";
import { size } from "../lib/format.js";
import { useAction } from "../lib/hooks.js";
import { html, useEffect, useState } from "../lib/ui.js";
import { Button, Icon, Problem } from "./basics.js";

// Not SVG: opened in a tab of its own, a blob would run its scripts as this site.
const PICTURES = ["image/png", "image/jpeg", "image/gif", "image/webp"];
const LARGEST_PREVIEW = 20e6;

export function saveBlob(blob, name) {
  const url = URL.createObjectURL(new Blob([blob], { type: "application/octet-stream" }));
  Object.assign(document.createElement("a"), { href: url, download: name }).click();
  setTimeout(URL.revokeObjectURL, 60_000, url);
}

function Picture({ file }) {
  const [url, setUrl] = useState();
  useEffect(() => {
    const made = api.file(file).then((blob) => URL.createObjectURL(new Blob([blob], { type: file.media_type })));
    made.then(setUrl, () => setUrl(undefined));
    return () => made.then(URL.revokeObjectURL, () => {});
  }, [file.sha256]);
  return url && html`<img src=${url} alt=${file.name} />`;
}

export function StoredFile({ file, preview = true }) {
  const save = useAction(async () => saveBlob(await api.file(file), file.name));
  const pictured = preview && PICTURES.includes(file.media_type) && file.size <= LARGEST_PREVIEW;
  return html`<div class="file">
    ${pictured && html`<${Picture} file=${file} />`}
    <div class="file-line">
      <${Icon} name="file" />
      <span class="name">${file.name}</span>
      <span class="muted">${size(Number(file.size))}</span>
      <${Button} kind="quiet small" icon="download" label="Download ${file.name}" busy=${save.busy} onClick=${save.run} />
    </div>
    <${Problem} error=${save.error} />
  </div>`;
}

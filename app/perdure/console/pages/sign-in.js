import { send } from "../lib/api.js";
import { useAction } from "../lib/hooks.js";
import { signIn, tokenInLink } from "../lib/session.js";
import { html } from "../lib/ui.js";
import { Button, Notice } from "../parts/basics.js";

export function SignInPage({ reason }) {
  const check = useAction(async (given) => {
    const token = tokenInLink(given) ?? given;
    const wrong = new Error("The server did not accept that token.");
    if (!/^[\x20-\x7e]+$/.test(token)) throw wrong;
    await send(["session"], { token }).catch((error) => Promise.reject(error.status === 401 ? wrong : error));
    signIn(token);
  });
  function submit(event) {
    event.preventDefault();
    check.run(event.currentTarget.elements.token.value.trim());
  }
  const problem = check.error?.message ?? reason;
  return html`<main class="sign-in">
    <form class="panel" onSubmit=${submit}>
      <img src="logo.svg" width="40" height="40" alt="" />
      <h1>Sign in to Perdure</h1>
      <p class="muted">Paste your token, or the link that <code>perdure serve</code> printed.</p>
      <div class="field"><label for="token">Token</label><input id="token" name="token" type="password" autocomplete="current-password" required autofocus /></div>
      ${problem && html`<${Notice}>${problem}<//>`}
      <${Button} type="submit" kind="primary" busy=${check.busy}>Sign in<//>
    </form>
  </main>`;
}

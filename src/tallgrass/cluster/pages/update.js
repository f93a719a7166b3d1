// Only what has changed is replaced, so the reader keeps their place and their selection.
function update(shown, fresh) {
  if (shown.isEqualNode(fresh)) return;
  if (shown.nodeType !== Node.ELEMENT_NODE || shown.nodeName !== fresh.nodeName) {
    if (!getSelection().containsNode(shown, true)) shown.replaceWith(fresh);
    return;
  }
  for (const { name } of [...shown.attributes]) if (!fresh.hasAttribute(name)) shown.removeAttribute(name);
  for (const { name, value } of fresh.attributes) shown.setAttribute(name, value);
  const wanted = [...fresh.childNodes];
  const ids = new Set(wanted.map((child) => child.id));
  for (const child of [...shown.children]) if (child.id && !ids.has(child.id)) child.remove();
  wanted.forEach((child, at) => {
    const here = shown.childNodes[at] ?? null;
    const known = child.id ? document.getElementById(child.id) : here?.id ? null : here;
    if (known !== here || !known) shown.insertBefore(known ?? child, here);
    if (known) update(known, child);
  });
  while (shown.childNodes.length > wanted.length) shown.lastChild.remove();
}

async function poll() {
  const notice = document.getElementById("lost");
  try {
    const answer = await fetch(location.href, { cache: "no-store", signal: AbortSignal.timeout(10000) });
    if (!answer.ok) throw new Error(answer.statusText);
    const page = new DOMParser().parseFromString(await answer.text(), "text/html");
    document.title = page.title;
    update(document.querySelector("main"), page.querySelector("main"));
    notice.hidden = true;
  } catch {
    notice.hidden = false;
  }
  setTimeout(poll, 2000);
}

setTimeout(poll, 2000);

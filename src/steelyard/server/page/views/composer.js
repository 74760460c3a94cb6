// The message box, with Send and Stop. Those are two buttons, so that a double click on one cannot hit the other.

import { ask, canAsk, currentThread } from "../actions.js";
import { onChange } from "../changes.js";
import { byId, submitOnEnter } from "../dom.js";
import { stopReply } from "../reply.js";
import { server } from "../server.js";
import { currentId, startChat } from "../store/chats.js";
import { readDraft, writeDraft } from "../store/drafts.js";
import { takeAttached } from "./attachments.js";
import { askForKey } from "./unlock.js";

const box = byId("text");
let shownId = ""; // the chat whose draft is in the box
let shownDraft = ""; // that draft, as last read or written

/** Except on a touch screen, where the keyboard would cover the chat. */
export function focusComposer() {
  if (!matchMedia("(pointer: coarse)").matches) box.focus();
}

function keepDraft() {
  shownDraft = box.value;
  if (shownId) writeDraft(box.value, shownId);
}

function showDraft() {
  if (!currentId()) return;
  const typedWhileLoading = shownId ? "" : box.value;
  if (shownId === currentId() && shownDraft === readDraft(shownId)) return;
  shownId = currentId();
  shownDraft = readDraft(shownId);
  box.value = shownDraft + typedWhileLoading;
  if (typedWhileLoading) keepDraft();
}

function showButtons() {
  if (canAsk() && document.activeElement === byId("stop")) focusComposer();
  byId("stop").hidden = canAsk();
  byId("send").ariaDisabled = String(!canAsk());
}

async function send(event) {
  event.preventDefault();
  const chatId = shownId;
  const text = box.value;
  if (!chatId || !text.trim() || !canAsk()) return;
  if (server.failure?.status === 401) return askForKey();
  box.value = "";
  focusComposer();
  // The stored draft goes only once the question is stored.
  const isStored = await ask(text.trimEnd(), currentThread().at(-1)?.id ?? null, takeAttached());
  if (isStored && readDraft(chatId) === text) writeDraft(shownId === chatId ? box.value : "", chatId);
}

submitOnEnter(box);
box.oninput = keepDraft;
byId("composer").onsubmit = send;
byId("stop").onclick = () => stopReply(currentId());
byId("new-chat").onclick = () => {
  startChat();
  focusComposer();
};
document.querySelector("main").addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing) stopReply(currentId());
});
onChange(["drafts"], showDraft);
onChange(["messages"], showButtons);

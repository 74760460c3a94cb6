// What a user can do to the open chat's messages.

import { isReplying, receiveReply } from "./reply.js";
import { chosenModel } from "./server.js";
import { currentSettings } from "./settings.js";
import { currentChat, currentId, messagesOf, newId, saveChat } from "./store/chats.js";
import { answeredTurns, newestLeaf, threadTo } from "./tree.js";

const TITLE_CHARACTERS = 80;

const currentMessages = () => messagesOf(currentId());
export const currentThread = () => threadTo(currentMessages(), currentChat()?.leaf);
export const canAsk = () => !isReplying(currentId());

export function titleFrom(text) {
  const start = text.trim().slice(0, 4 * TITLE_CHARACTERS).replace(/\s+/g, " ");
  return [...start].slice(0, TITLE_CHARACTERS).join("");
}

/** Asks a question after the reply whose id is `parent`, or first if that is null. It tells whether it was stored. */
export function ask(content, parent, images = []) {
  const question = { id: newId(), chat: currentId(), parent, role: "user", created: Date.now(), content };
  if (images.length) question.images = images; // as data URLs
  const skipped = currentMessages().get(parent)?.skipped ?? 0;
  return answer(question, newId(), skipped, [question]);
}

/** Asks for another version of a reply. One that has no text is replaced. */
export function regenerate(reply, skipped = reply.skipped) {
  const isEmpty = reply.ending && !reply.content && !reply.reasoning;
  const isLast = newestLeaf(currentMessages(), reply.id) === reply.id;
  answer(currentMessages().get(reply.parent), isEmpty && isLast ? reply.id : newId(), skipped, []);
}

/** Number of earlier turns that were sent with the question of a reply. */
export function turnsSent(reply) {
  return answeredTurns(threadTo(currentMessages(), reply.parent)).length - reply.skipped;
}

export function regenerateWithLessHistory(reply) {
  regenerate(reply, reply.skipped + Math.ceil(turnsSent(reply) / 2));
}

export function showVersion(message) {
  saveChat({ ...currentChat(), leaf: newestLeaf(currentMessages(), message.id) });
}

function answer(question, id, skipped, unsaved) {
  const model = chosenModel()?.id ?? currentSettings().model;
  const reply = {
    id,
    chat: question.chat,
    parent: question.id,
    role: "assistant",
    created: Date.now(),
    content: "",
    reasoning: "",
    model,
    skipped,
  };
  const settings = { ...currentSettings(), model };
  const before = currentChat() ?? { id: question.chat, title: titleFrom(question.content) };
  const history = answeredTurns(threadTo(currentMessages(), question.parent)).slice(skipped).flat();
  receiveReply(reply, [...history, question], settings);
  return saveChat({ ...before, settings, leaf: id, updated: reply.created }, ...unsaved, reply);
}

// Receiving replies. Each chat may have one under way, and it goes on while another chat is open.

import { Failure, streamChat } from "./api.js";
import { changed, onChange } from "./changes.js";
import { announce } from "./dom.js";
import { samplingFields } from "./settings.js";
import { chatById, saveMessage } from "./store/chats.js";

const SAVE_EVERY_MS = 500;

const underWay = new Map(); // by chat id

export const isReplying = (chatId) => underWay.has(chatId);

export function stopReply(chatId) {
  underWay.get(chatId)?.controller.abort();
}

/** The `Reception` of a message, while this tab is receiving it. */
export function receptionOf(message) {
  const reception = underWay.get(message.chat);
  return reception?.reply === message ? reception : undefined;
}

class Reception {
  controller = new AbortController();
  progress = null; // the last `prompt_progress`
  #started = performance.now();
  #firstToken = null;
  #saved = performance.now();

  constructor(reply) {
    this.reply = reply;
  }

  add({ choices, usage, prompt_progress }) {
    const { reply } = this;
    const { content, reasoning_content } = choices[0]?.delta ?? {};
    const now = performance.now();
    if (prompt_progress) {
      this.progress = prompt_progress;
      reply.promptTokens = prompt_progress.total;
    }
    if (content || reasoning_content) {
      this.#firstToken ??= now;
      reply.content += content ?? "";
      reply.reasoning += reasoning_content ?? "";
      reply.tokens = (reply.tokens ?? 0) + 1; // a chunk may hold more than one, which `usage` corrects
    }
    if (choices[0]?.finish_reason) reply.ending = choices[0].finish_reason;
    if (usage) this.#account(usage, now);
    if (now - this.#saved > SAVE_EVERY_MS) this.save();
    changed("messages");
  }

  #account(usage, now) {
    const { reply } = this;
    reply.promptTokens = usage.prompt_tokens;
    reply.tokens = usage.completion_tokens;
    if (this.#firstToken === null) return;
    reply.firstTokenMs = this.#firstToken - this.#started;
    reply.decodeMs = now - this.#firstToken;
  }

  save() {
    this.#saved = performance.now();
    if (chatById(this.reply.chat)) saveMessage(this.reply); // unless the chat has been deleted
  }
}

function contentOf({ content, images }) {
  if (!images) return content;
  return [...images.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text: content }];
}

function requestBody(history, settings) {
  const system = settings.system.trim() ? [{ role: "system", content: settings.system }] : [];
  const turns = history.map((each) => ({ role: each.role, content: contentOf(each), reasoning_content: each.reasoning }));
  return {
    model: settings.model,
    messages: [...system, ...turns],
    stream: true,
    stream_options: { include_usage: true },
    return_progress: true,
    ...samplingFields(settings),
  };
}

/** Fills in `reply` as it arrives. However that ends, the reply is saved with an `ending`. */
export async function receiveReply(reply, history, settings) {
  const reception = new Reception(reply);
  const { signal } = reception.controller;
  underWay.set(reply.chat, reception);
  announce("Waiting for the reply.");
  try {
    for await (const chunk of streamChat(requestBody(history, settings), signal)) reception.add(chunk);
    const isAtLimit = reply.tokens === Number(settings.max_tokens);
    if (reply.ending === "length" && !isAtLimit) reply.ending = "context";
  } catch (error) {
    if (signal.aborted) reply.ending = "stopped";
    else recordFailure(reply, error);
  }
  underWay.delete(reply.chat);
  reception.save();
  announce(reply.error ?? (reply.ending === "stop" ? "The reply is complete." : "The reply was cut short."));
}

function recordFailure(reply, error) {
  reply.ending = error.code === "context_length_exceeded" ? "too long" : "failed";
  reply.error = error instanceof Failure ? error.message : "The server's answer cannot be read.";
}

onChange(["chats"], () => {
  for (const chatId of underWay.keys()) {
    if (!chatById(chatId)) stopReply(chatId);
  }
});

addEventListener("pagehide", () => {
  for (const reception of underWay.values()) reception.save();
});

// The name and the meaning of each line of the ledger, and of each basis that a figure can have.

export const LINES = {
  rate: ["Now", "Tokens generated a second over the last two seconds, for all of this model's users together."],
  ceiling: [
    "Ceiling",
    "The most that this device could generate for the replies now running, or for one. Each step must read the " +
      "weights from memory, so the memory's bandwidth usually sets it.",
  ],
  running: ["Running", "Replies that are being generated now, and how many can be at once (--batch)."],
  waiting: ["Waiting", "Requests in the queue for a place."],

  weights: ["Weights", "The model's parameters, as they are loaded."],
  expert_cache: ["Expert cache", "Copies of some of the experts, where all of them are in host memory."],
  kv_cache: ["KV cache", "What the model keeps of each token that it has read. It grows with the context."],
  state: ["State", "What recurrent layers keep for each reply, however long it is."],
  workspace: ["Workspace", "Room for the intermediate results of one step."],
  draft: ["Draft", "What speculative decoding adds, to guess several tokens ahead."],
  vision: ["Vision", "The tower that turns an image into tokens, with its workspace."],
  runtime: ["Runtime", "The program itself: Python, the tokenizer, the GPU's driver, and room for requests."],
  total: ["Planned", "The sum of the lines above, worked out before the model was loaded."],
  measured: ["In use", "What the system says that the server holds on the device now, for all of its models."],
  budget: ["Budget", "The memory that the plan had to fit in: --memory, or what was free at the start."],

  held: ["Held", "Tokens of the replies that are running."],
  cached: ["Kept", "Tokens of finished chats, kept so that the next turn need not read them again. They give way."],
  free: ["Free", "Room that holds nothing yet."],
};

export const BASES = {
  anchored: "This figure is anchored: it is read from the headers of the model's files.",
  derived: "This figure is derived: it is calculated from the model's config.",
  measured: "This figure is an allowance that was measured on other runs.",
  estimated: "This figure is an estimate.",
};

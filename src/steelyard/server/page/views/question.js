// One of the user's messages, and its editor.

import { ask, canAsk } from "../actions.js";
import { copyButton } from "../clipboard.js";
import { button, element, setText, submitOnEnter } from "../dom.js";
import { picture } from "../picture.js";
import { readDraft, writeDraft } from "../store/drafts.js";
import { VersionSwitch } from "./versions.js";

export class QuestionView {
  #message;
  #isEditing = false; // the editor is also open while it has a draft, as after a reload
  #pictures = element("div", { className: "pictures" });
  #text = element("p", { className: "plain", dir: "auto" });
  #versions = new VersionSwitch();
  #edit = button("Edit", () => this.#openEditor());
  #copy = copyButton("Copy question", () => this.#message.content);
  #footer = element("footer", {}, this.#versions.element, this.#copy, this.#edit);
  #box = element("textarea", { dir: "auto", ariaLabel: "Edited question" });
  #submit = element("button", { className: "primary" }, "Ask again");
  #cancel = button("Cancel", () => this.#discardEdit(), { className: "" });
  #editor = element("form", {}, this.#box, element("div", { className: "row end" }, this.#cancel, this.#submit));
  element = element("article", { className: "question", ariaLabel: "You" });

  constructor() {
    this.element.append(this.#pictures, this.#text, this.#editor, this.#footer);
    submitOnEnter(this.#box);
    this.#box.oninput = () => {
      this.#isEditing = true;
      this.#keep(this.#box.value);
    };
    this.#box.onkeydown = (event) => {
      const isUnchanged = this.#box.value === this.#message.content;
      if (event.key === "Escape" && isUnchanged) this.#discardEdit();
    };
    this.#editor.onsubmit = (event) => {
      event.preventDefault();
      this.#askAgain();
    };
  }

  show(message, versions) {
    if (message.id !== this.#message?.id) {
      this.#pictures.replaceChildren(...(message.images ?? []).map((url) => picture(url, "Your image")));
    }
    this.#message = message;
    setText(this.#text, message.content);
    this.#versions.show(message, versions);
    this.#submit.ariaDisabled = String(!canAsk());
    this.#showEditor();
  }

  #showEditor() {
    const draft = readDraft(this.#message.chat, this.#message.id);
    const isOpen = this.#isEditing || draft !== "";
    if (draft && draft !== this.#box.value) this.#box.value = draft;
    this.#editor.hidden = !isOpen;
    this.#text.hidden = isOpen;
    this.#footer.hidden = isOpen;
  }

  #keep(text) {
    writeDraft(text, this.#message.chat, this.#message.id);
  }

  #openEditor() {
    this.#isEditing = true;
    this.#box.value = this.#message.content;
    this.#showEditor();
    this.#box.focus();
  }

  #discardEdit() {
    this.#isEditing = false;
    this.#keep("");
    this.#showEditor();
    this.#edit.focus();
  }

  async #askAgain() {
    if (!this.#box.value.trim() || !canAsk()) return;
    await ask(this.#box.value.trimEnd(), this.#message.parent, this.#message.images);
    this.#isEditing = false;
    this.#keep("");
  }
}

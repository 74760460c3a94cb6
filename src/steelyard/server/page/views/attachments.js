// The images that will go with the next question. They are chosen, pasted or dropped, and a click removes one.

import { onChange } from "../changes.js";
import { button, byId } from "../dom.js";
import { picture } from "../picture.js";
import { server } from "../server.js";

const picker = byId("pictures");
const attached = byId("attached");

const takesImages = () => server.figures?.plan.images_refused === null;

/** The images as data URLs. They then leave the message box. */
export function takeAttached() {
  const urls = [...attached.children].map((holder) => holder.value).filter(Boolean);
  attached.replaceChildren();
  return urls;
}

function attach(files) {
  for (const file of files) {
    const reader = new FileReader();
    const holder = button("", () => holder.remove(), { title: `Remove ${file.name}` });
    attached.append(holder); // now, which keeps their order
    reader.onload = () => {
      holder.value = reader.result;
      holder.append(picture(reader.result, holder.title));
    };
    reader.onerror = () => holder.remove();
    reader.readAsDataURL(file);
  }
}

function attachFrom(event, transfer) {
  const images = [...transfer.files].filter((file) => picker.accept.split(",").includes(file.type));
  if (!takesImages() || !images.length) return;
  event.preventDefault();
  attach(images);
}

byId("attach").onclick = () => picker.click();
picker.onchange = () => {
  attach(picker.files);
  picker.value = "";
};
byId("text").onpaste = (event) => attachFrom(event, event.clipboardData);
byId("text").ondrop = (event) => attachFrom(event, event.dataTransfer);
onChange(["server"], () => {
  byId("attach").hidden = !takesImages();
});

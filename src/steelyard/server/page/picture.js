// Shows a user's image. It is drawn on a canvas, so the page's policy need not let any <img> load a data URL.

import { element } from "./dom.js";

const HEIGHT = 384; // twice what is shown, at most

export function picture(url, label) {
  const canvas = element("canvas", { role: "img", ariaLabel: label });
  const bytes = Uint8Array.from(atob(url.slice(url.indexOf(",") + 1)), (character) => character.charCodeAt(0));
  createImageBitmap(new Blob([bytes])).then(
    (bitmap) => {
      canvas.height = Math.min(HEIGHT, bitmap.height);
      canvas.width = Math.ceil((bitmap.width * canvas.height) / bitmap.height);
      canvas.getContext("2d").drawImage(bitmap, 0, 0, canvas.width, canvas.height);
      bitmap.close();
    },
    () => canvas.getContext("2d").fillText("This image cannot be read.", 8, 16),
  );
  return canvas;
}

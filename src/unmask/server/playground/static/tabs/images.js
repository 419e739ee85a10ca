// Images waiting to be sent with the next message, as data URLs.

import { $, h, patch, tell } from "../lib/dom.js";

const MAX_MB = 10;
const TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];
const picker = $("#image-picker");
const button = $("#add-image");

export let images = [];

export function setImages(urls) {
  images = urls;
  const thumbnail = (src, index) => {
    const onclick = () => {
      setImages(images.toSpliced(index, 1));
      button.focus();
    };
    return h(
      "button",
      { type: "button", title: "Remove", onclick },
      h("img", { src, alt: `Remove image ${index + 1}` }),
    );
  };
  patch($("#attached"), images.map(thumbnail));
}

export function allowImages(allowed) {
  button.hidden = !allowed;
}

function attach(files) {
  for (const file of files) {
    const refuse = (why) => tell($("#chat-notice"), `${file.name} ${why}; choose another image.`);
    if (!TYPES.includes(file.type)) refuse("is not a PNG, JPEG, WebP or GIF");
    else if (file.size > MAX_MB << 20) refuse(`is larger than ${MAX_MB} MB`);
    else {
      const reader = new FileReader();
      reader.onload = () => setImages([...images, reader.result]);
      reader.onerror = () => refuse("cannot be read");
      reader.readAsDataURL(file);
    }
  }
}

picker.accept = TYPES.join(",");
button.onclick = () => picker.click();
picker.onchange = () => {
  attach(picker.files);
  picker.value = "";
};
$("#message").addEventListener("paste", (event) => button.hidden || attach(event.clipboardData.files));

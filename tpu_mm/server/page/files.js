// A user's files: what kind each is, how it looks, and how it goes into a chat.

// A browser knows no type for some of these extensions. `read` has the modalities that can take the kind, best first.
const KINDS = {
  image: { noun: "a photo", type: "image/*", extensions: [".heic", ".heif", ".tif", ".tiff"], read: ["image"] },
  pdf: { noun: "a PDF", type: "application/pdf", extensions: [".pdf"], read: ["image"] },
  video: { noun: "a clip", type: "video/*", extensions: [".mkv", ".mov", ".ts"], read: ["video", "audio"] },
  audio: { noun: "a recording", type: "audio/*", extensions: [".flac", ".m4a", ".opus", ".amr"], read: ["audio"] },
};

function kindsFor(modalities) {
  return Object.values(KINDS).filter((kind) => kind.read.some((modality) => modalities.includes(modality)));
}

/** For example, "a photo or a PDF". It is empty if the model takes no file. */
export function describeKinds(modalities) {
  const nouns = kindsFor(modalities).map((kind) => kind.noun);
  return new Intl.ListFormat("en-GB", { type: "disjunction" }).format(nouns);
}

/** For a file input's `accept`. */
export function acceptedTypes(modalities) {
  return kindsFor(modalities).flatMap((kind) => [kind.type, ...kind.extensions]).join(",");
}

function kindOf(file) {
  const kinds = Object.values(KINDS);
  const byType = kinds.find((kind) => file.type.startsWith(kind.type.replace("*", "")));
  const name = file.name.toLowerCase();
  return byType ?? kinds.find((kind) => kind.extensions.some((extension) => name.endsWith(extension)));
}

/** The one of these modalities that takes the file, or undefined. A model that only hears takes a clip's sound. */
export function modalityOf(file, modalities) {
  return kindOf(file)?.read.find((modality) => modalities.includes(modality));
}

export async function chatPart(file, modalities) {
  const url = await dataUrl(file);
  if (kindOf(file) === KINDS.pdf) return { type: "file", file: { filename: file.name, file_data: url } };
  const type = `${modalityOf(file, modalities)}_url`;
  return { type, [type]: { url } };
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read`));
    reader.readAsDataURL(file);
  });
}

/** A list item with the file's name, under a picture or a player if the browser can show the file. */
export function preview(file) {
  const item = document.createElement("li");
  const kind = kindOf(file);
  // Opened in a tab of its own, an SVG's address would run its script in this origin.
  if (kind !== KINDS.pdf && !file.type.includes("xml")) {
    const media = document.createElement(kind === KINDS.image ? "img" : kind.read[0]);
    media.alt = "";
    media.controls = true;
    media.onerror = () => {
      media.hidden = true;
    };
    media.src = URL.createObjectURL(file);
    item.append(media);
  }
  const caption = document.createElement("span");
  caption.textContent = file.name;
  item.append(caption);
  return item;
}

/** Removes an element, and lets the browser free the files that it shows. */
export function discard(element) {
  for (const media of element.querySelectorAll("[src]")) URL.revokeObjectURL(media.src);
  element.remove();
}

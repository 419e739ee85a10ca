const LARGEST_TABLE = 4e6; // beyond it, the changed stretch is shown as removed and added whole

/** The lines of both texts in order, each `{sign, text}` with "-", "+" or " ". */
export function diff(before, after) {
  const a = before.split("\n"), b = after.split("\n");
  const shorter = Math.min(a.length, b.length);
  let head = 0, tail = 0;
  while (head < shorter && a[head] === b[head]) head++;
  while (head + tail < shorter && a.at(-1 - tail) === b.at(-1 - tail)) tail++;
  return [
    ...signed(" ", a.slice(0, head)),
    ...changes(a.slice(head, a.length - tail), b.slice(head, b.length - tail)),
    ...signed(" ", a.slice(a.length - tail)),
  ];
}

const signed = (sign, lines) => lines.map((text) => ({ sign, text }));

/** By the longest common subsequence. */
function changes(a, b) {
  if (a.length * b.length > LARGEST_TABLE) return [...signed("-", a), ...signed("+", b)];
  const common = Array.from({ length: a.length + 1 }, () => new Uint16Array(b.length + 1));
  for (let i = a.length - 1; i >= 0; i--) {
    for (let j = b.length - 1; j >= 0; j--) {
      common[i][j] = a[i] === b[j] ? common[i + 1][j + 1] + 1 : Math.max(common[i + 1][j], common[i][j + 1]);
    }
  }
  const lines = [];
  let i = 0, j = 0;
  while (i < a.length && j < b.length) {
    if (a[i] === b[j]) lines.push({ sign: " ", text: a[i++] }), j++;
    else if (common[i + 1][j] >= common[i][j + 1]) lines.push({ sign: "-", text: a[i++] });
    else lines.push({ sign: "+", text: b[j++] });
  }
  return [...lines, ...signed("-", a.slice(i)), ...signed("+", b.slice(j))];
}

/** One hunk of a unified diff, or "" if the texts are the same. */
export function unified(path, before, after) {
  const lines = diff(before, after), changed = (line) => line.sign !== " ";
  const first = lines.findIndex(changed);
  if (first < 0) return "";
  const hunk = lines.slice(first, lines.findLastIndex(changed) + 1);
  const range = (without) => `${first + 1},${hunk.filter((line) => line.sign !== without).length}`;
  const header = [`--- ${path}`, `+++ ${path}`, `@@ -${range("+")} +${range("-")} @@`];
  return [...header, ...hunk.map((line) => line.sign + line.text)].join("\n");
}

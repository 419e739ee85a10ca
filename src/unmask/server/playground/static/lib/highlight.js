// A small lexer that is right about comments, strings and numbers in most languages, and guesses at keywords.

const words = (list) => new RegExp(`\\b(?:${list.trim().split(/\s+/).join("|")})\\b`);
const SHARED = "break case class continue else false finally for if import in return true try while";
const QUOTED = /"(?:\\.|[^"\\\n])*"?|'(?:\\.|[^'\\\n])*'/;
const C_COMMENT = /(?<!:)\/\/.*|\/\*[^]*?(?:\*\/|$)/;
const either = (...patterns) => new RegExp(patterns.map((pattern) => pattern.source).join("|"));

const C_LIKE = {
  comment: C_COMMENT,
  string: either(QUOTED, /`(?:\\.|[^`\\])*`?/),
  keyword: words(`${SHARED} async await bool catch char const default do double enum export extends float fn from func
    function impl int interface let long match mut namespace new nil null of package private pub public static struct
    switch this throw typeof undefined use using var void`),
};
const SCRIPT = {
  comment: /(?<![$\w])#.*/,
  string: either(/"""[^]*?(?:"""|$)|'''[^]*?(?:'''|$)/, QUOTED),
  keyword: words(`${SHARED} False None True and as assert async await def del do done elif end except fi from global
    is lambda not or pass raise then with yield`),
};
const MARKUP = {
  comment: either(/<!--[^]*?(?:-->|$)/, C_COMMENT),
  string: /(?<=[=(,:] ?)(?:"[^"\n]*"|'[^'\n]*')/,
  keyword: either(/(?<=<[/!]?)[A-Za-z][\w-]*/, words("const function let return var")),
};
const SQL = {
  comment: /--.*/,
  string: QUOTED,
  keyword: words(`AND AS ASC BY CREATE DELETE DESC DISTINCT FROM GROUP HAVING IN INNER INSERT INTO JOIN KEY LEFT LIMIT
    NOT NULL ON OR ORDER PRIMARY SELECT SET TABLE UPDATE VALUES WHERE`),
};
const JSON_LIKE = { name: /"(?:\\.|[^"\\\n])*"(?=\s*:)/, string: QUOTED, keyword: words("true false null") };

function lexer(rules) {
  const all = { ...rules, number: /\b\d[\w.]*/, call: /\b[A-Za-z_]\w*(?=\()/ };
  return new RegExp(Object.entries(all).map(([kind, rule]) => `(?<${kind}>${rule.source})`).join("|"), "g");
}

const LEXERS = new Map([
  [C_LIKE, "c c# c++ cpp cs csharp css go java javascript js jsx kotlin php rs rust swift ts tsx typescript"],
  [SCRIPT, "bash console dockerfile perl py python r rb ruby sh shell toml yaml yml zsh"],
  [MARKUP, "html svg vue xml"],
  [SQL, "sql"],
  [JSON_LIKE, "json"],
].flatMap(([rules, names]) => names.split(" ").map((name) => [name, lexer(rules)])));

const LONGEST_LINE = 2000; // past this, code is left plain: the patterns may look ahead to the end of a line

/** For each of `lines`, the runs `{kind, from, to}` that cover it. Plain runs have no kind. */
export function highlight(lines, language) {
  const pattern = lines.every((line) => line.length <= LONGEST_LINE) && LEXERS.get(language.toLowerCase());
  const matches = pattern ? [...lines.join("\n").matchAll(pattern)] : [];
  let start = 0, next = 0;
  return lines.map((line) => {
    const runs = [];
    for (let from = 0; from < line.length; from = runs.at(-1).to) {
      while (matches[next] && matches[next].index + matches[next][0].length <= start + from) next++;
      const match = matches[next], ahead = match ? match.index - start : Infinity;
      const kind = ahead > from ? undefined : Object.keys(match.groups).find((kind) => match.groups[kind]);
      runs.push({ kind, from, to: Math.min(line.length, kind ? ahead + match[0].length : ahead) });
    }
    start += line.length + 1;
    return runs;
  });
}

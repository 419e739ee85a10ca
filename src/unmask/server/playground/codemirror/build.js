// Bundles entry.js into ../static/vendor, beside the licence of every package that it is made from.

const BUNDLE = "../static/vendor/codemirror.js";
const LICENCES = "../static/vendor/codemirror-licences.txt";
const BANNER = "/*! CodeMirror 6 and its dependencies. Copyrights and licences: codemirror-licences.txt */\n";

function deno(...args) {
  const { success, stdout } = new Deno.Command(Deno.execPath(), { args, stderr: "inherit" }).outputSync();
  if (!success) Deno.exit(1);
  return new TextDecoder().decode(stdout);
}

function licenceOf({ name, version, localPath }) {
  return `==== ${name} ${version} ====\n\n${Deno.readTextFileSync(`${localPath}/LICENSE`).trim()}\n`;
}

Deno.writeTextFileSync(BUNDLE, BANNER + deno("bundle", "--platform=browser", "--minify", "entry.js"));
const packages = Object.values(JSON.parse(deno("info", "--json", "entry.js")).npmPackages);
Deno.writeTextFileSync(LICENCES, packages.map(licenceOf).join("\n"));

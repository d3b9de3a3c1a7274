// Reads [[expression, context], ...] as JSON from a file, and prints what GitHub's own evaluator makes of each.
import { readFileSync } from "node:fs";
import { data, Evaluator, Lexer, Parser } from "@actions/expressions";

const values = JSON.parse(readFileSync(process.argv[2], "utf8")).map(([source, context]) => {
  const tree = new Parser(new Lexer(source).lex().tokens, Object.keys(context), []).parse();
  return new Evaluator(tree, JSON.parse(JSON.stringify(context), data.reviver)).evaluate().coerceString();
});
console.log(JSON.stringify(values));

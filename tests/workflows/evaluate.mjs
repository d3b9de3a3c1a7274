// Reads [[expression, context], ...] as JSON, and prints what GitHub's own evaluator makes of each.
import { data, Evaluator, Lexer, Parser } from "@actions/expressions";

const values = JSON.parse(process.argv[2]).map(([source, context]) => {
  const tree = new Parser(new Lexer(source).lex().tokens, Object.keys(context), []).parse();
  return new Evaluator(tree, JSON.parse(JSON.stringify(context), data.reviver)).evaluate().coerceString();
});
console.log(JSON.stringify(values));

//! Reads PTX as functions of instructions. Any text gives some; what is wrong with it is for the driver to say.

use std::{
    collections::{HashMap, HashSet},
    ops::Range,
};

use super::tokens::{Token, Tokens};

/// An instruction, or a declaration, whose opcode is then its first directive.
#[derive(Default)]
pub(super) struct Instruction<'a> {
    /// From its guard to the end of its semicolon.
    pub(super) span: Range<usize>,
    pub(super) is_guarded: bool,
    pub(super) opcode: &'a str,
    pub(super) modifiers: Vec<&'a str>,
    /// The registers, numbers and symbols outside the brackets, without their signs. A destination comes first.
    pub(super) operands: Vec<&'a str>,
    /// The tokens between the brackets, of which the first is the base.
    pub(super) address: Vec<&'a str>,
}

impl Instruction<'_> {
    pub(super) fn has(&self, modifier: &str) -> bool {
        self.modifiers.contains(&modifier)
    }
}

/// A function or a kernel that has a body.
#[derive(Default)]
pub(super) struct Function<'a> {
    pub(super) is_kernel: bool,
    /// The words before its body, which include its parameters' names.
    pub(super) heading: HashSet<&'a str>,
    pub(super) code: Vec<Instruction<'a>>,
    /// Indices into the code. Inline assembly can repeat a label.
    pub(super) labels: HashMap<&'a str, Vec<usize>>,
}

fn is_name(text: &str) -> bool {
    text.starts_with(|first: char| first.is_ascii_alphanumeric() || matches!(first, '_' | '$' | '%'))
}

pub(super) fn functions(ptx: &str) -> Vec<Function<'_>> {
    let (mut tokens, mut functions) = (Tokens::new(ptx), Vec::new());
    while let Some(directive) = tokens.find(|token| matches!(token.text, ".entry" | ".func")) {
        let mut function = Function { is_kernel: directive.text == ".entry", ..Function::default() };
        let end = tokens.find(|token| {
            function.heading.insert(token.text);
            matches!(token.text, "{" | ";")
        });
        if end.is_some_and(|end| end.text == "{") {
            read_body(ptx, &mut tokens, &mut function);
            functions.push(function);
        }
    }
    functions
}

/// Reads up to the brace that closes the function.
fn read_body<'a>(ptx: &str, tokens: &mut Tokens<'a>, function: &mut Function<'a>) {
    let mut depth = 1;
    while depth > 0
        && let Some(first) = tokens.next()
    {
        let next = tokens.clone().next().map(|token| token.text);
        match first.text {
            "{" => depth += 1,
            "}" => depth -= 1,
            // This directive ends with its line, and has no semicolon.
            ".loc" => {
                let start = first.span().start;
                let end = ptx[start..].find('\n').map_or(ptx.len(), |len| start + len);
                let on_the_line = tokens.clone().take_while(|token| token.span().start < end).count();
                tokens.take(on_the_line).for_each(drop);
            }
            label if next == Some(":") => {
                function.labels.entry(label).or_default().push(function.code.len());
                tokens.next();
            }
            ";" => {}
            _ => function.code.push(read_statement(first, tokens)),
        }
    }
}

fn read_statement<'a>(first: Token<'a>, tokens: &mut Tokens<'a>) -> Instruction<'a> {
    let mut span = first.span();
    let words = tokens.inspect(|token| span.end = token.span().end).map(|token| token.text);
    let mut words = words.take_while(|&text| text != ";");
    let is_guarded = first.text == "@";
    let opcode =
        if is_guarded { words.by_ref().filter(|text| is_name(text)).nth(1) } else { Some(first.text) };
    let Some(opcode) = opcode else { return Instruction::default() };
    let mut instruction = Instruction { is_guarded, opcode, ..Default::default() };
    let mut is_in_brackets = false;
    for word in words {
        match word {
            "[" | "]" => is_in_brackets = word == "[",
            _ if is_in_brackets => instruction.address.push(word),
            _ if word.starts_with('.') => instruction.modifiers.push(word),
            _ if is_name(word) => instruction.operands.push(word),
            _ => {}
        }
    }
    Instruction { span, ..instruction }
}

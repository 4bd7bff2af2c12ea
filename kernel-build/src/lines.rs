//! Edits the PTX that LLVM wrote, one instruction to a line, with the IR of each function at hand.

use std::collections::HashMap;

/// Calls `study` with the body of each function in the IR, and then `edit` with each instruction that came of it.
/// Inline assembly did not, and stays as it is.
pub(crate) fn edit_instructions<T>(
    ptx: &str,
    ir: &str,
    study: impl Fn(&str) -> T,
    edit: impl Fn(&str, &T) -> Option<String>,
) -> String {
    let functions: HashMap<_, _> = ir.split("\ndefine ").skip(1).filter_map(|it| named(it, &study)).collect();
    let (mut edited, mut function, mut is_inline) = (String::new(), None, false);
    for line in ptx.lines() {
        match line.trim() {
            "// begin inline asm" => is_inline = true,
            "// end inline asm" => is_inline = false,
            _ => {}
        }
        if line.starts_with('.') && line.split_whitespace().any(|word| matches!(word, ".entry" | ".func")) {
            function = name_in_heading(line).and_then(|name| functions.get(name));
        }
        match function.filter(|_| !is_inline).and_then(|function| edit(line.trim(), function)) {
            Some(instruction) => edited.extend(["\t", &instruction, "\n"]),
            None => edited.extend([line, "\n"]),
        }
    }
    edited
}

/// A function of the IR, under the name that it has in PTX.
fn named<T>(definition: &str, study: impl Fn(&str) -> T) -> Option<(String, T)> {
    let (_, rest) = definition.split_once('@')?;
    let (name, rest) =
        rest.strip_prefix('"').map_or_else(|| rest.split_once('('), |rest| rest.split_once('"'))?;
    let name = name.replace(|it: char| !it.is_ascii_alphanumeric() && !matches!(it, '_' | '$'), "_$_");
    Some((name, study(rest.split_once("\n}")?.0)))
}

fn name_in_heading(line: &str) -> Option<&str> {
    Some(line.split("//").next()?.split_whitespace().last()?.trim_end_matches(['(', ')']))
}

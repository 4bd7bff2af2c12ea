//! Draws snapshots as rows of memory, read like lines of text.

use std::fmt::{self, Write};

use cuda_allocator::{RangeState, Snapshot};

const STATES: [(RangeState, &str, &str); 4] = [
    (RangeState::Used, "used", "#2b6cb0"),
    (RangeState::Cached, "cached", "#63c7b2"),
    (RangeState::Waiting, "waiting for the GPU", "#f0a030"),
    (RangeState::Free, "free", "#e2e6ec"),
];
const COLUMNS: usize = 800;
const ROWS: usize = 8;
const ROW_HEIGHT: usize = 16;
const MARGIN: usize = 20;
const PANEL_HEIGHT: usize = ROWS * ROW_HEIGHT + 70;

pub fn draw(panels: &[(&str, Snapshot)]) -> Result<String, fmt::Error> {
    let (width, height) = (COLUMNS + 2 * MARGIN, panels.len() * PANEL_HEIGHT + MARGIN);
    let mut svg = String::new();
    write!(svg, r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" "#)?;
    writeln!(svg, r##"font-family="sans-serif" font-size="13" fill="#1a202c">"##)?;
    writeln!(svg, r#"<rect width="{width}" height="{height}" fill="white"/>"#)?;
    for (index, (title, snapshot)) in panels.iter().enumerate() {
        writeln!(svg, r#"<g transform="translate({MARGIN} {})">"#, MARGIN + index * PANEL_HEIGHT)?;
        panel(&mut svg, title, snapshot)?;
        writeln!(svg, "</g>")?;
    }
    writeln!(svg, "</svg>")?;
    Ok(svg)
}

fn panel(svg: &mut String, title: &str, snapshot: &Snapshot) -> fmt::Result {
    let mib = |bytes: usize| bytes as f64 / f64::from(1 << 20);
    let total = snapshot.ranges().iter().map(|range| range.len).sum();
    writeln!(svg, r#"<text y="10" font-weight="bold">{title}: {:.0} MiB</text>"#, mib(total))?;
    let cells = cells(snapshot, total);
    for (index, (state, name, colour)) in STATES.into_iter().enumerate() {
        write!(svg, r#"<path fill="{colour}" d=""#)?;
        for (row, cells) in cells.chunks(COLUMNS).enumerate() {
            let mut x = 0;
            for run in cells.chunk_by(|a, b| a == b) {
                if run[0] == index {
                    write!(svg, "M{x} {}h{}v{}H{x}z", 20 + row * ROW_HEIGHT, run.len(), ROW_HEIGHT - 2)?;
                }
                x += run.len();
            }
        }
        let (x, y) = ([0, 160, 330, 580][index], ROWS * ROW_HEIGHT + 28);
        writeln!(svg, r#"M{x} {y}h12v12H{x}z"/>"#)?;
        writeln!(
            svg,
            r#"<text x="{}" y="{}">{name}, {:.1} MiB</text>"#,
            x + 18,
            y + 11,
            mib(snapshot.bytes(state))
        )?;
    }
    Ok(())
}

/// Cuts the ranges, end to end, into equal cells, and gives the state that most of each is in.
fn cells(snapshot: &Snapshot, total: usize) -> Vec<usize> {
    let cell_size = total.div_ceil(ROWS * COLUMNS).max(1);
    let mut shares = vec![[0; STATES.len()]; total.div_ceil(cell_size)];
    let mut position = 0;
    for range in snapshot.ranges() {
        let state = STATES.iter().position(|known| known.0 == range.state).unwrap_or(0);
        let end = position + range.len;
        while position < end {
            let step = (cell_size - position % cell_size).min(end - position);
            shares[position / cell_size][state] += step;
            position += step;
        }
    }
    shares.iter().map(|share| (0..share.len()).max_by_key(|&state| share[state]).unwrap_or(0)).collect()
}

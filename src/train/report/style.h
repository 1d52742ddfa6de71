#pragma once

#include <string_view>

namespace sluice::train {

// The colors are Okabe and Ito's, which the color-blind can tell apart.
inline constexpr std::string_view kReportStyle = R"css(
:root { color-scheme: light dark; --page: #f5f6f8; --card: #fff; --ink: #1b2129; --soft: #5c6675;
        --rule: #e2e5ea; }
@media (prefers-color-scheme: dark) {
  :root { --page: #12161b; --card: #1b2129; --ink: #e6e9ee; --soft: #9aa4b2; --rule: #303845; }
}
.color-0 { color: #0a84c9; } .color-1 { color: #d55e00; } .color-2 { color: #009e73; }
.color-3 { color: #e69f00; } .color-4 { color: #cc79a7; } .color-5 { color: #56b4e9; }

body { max-width: 1140px; margin: 0 auto; padding: 24px 16px; background: var(--page);
       color: var(--ink); font: 14px/1.45 system-ui, sans-serif; overflow-wrap: anywhere; }
h1 { margin: 0; font-size: 24px; }
h2, summary { margin: 0 0 8px; font-size: 15px; font-weight: 600; }
section > h2 { margin-top: 24px; font-size: 18px; }
.charts { display: grid; gap: 16px;
          grid-template-columns: repeat(auto-fill, minmax(min(420px, 100%), 1fr)); }
figure, details, dl, .error { margin: 0; padding: 16px; background: var(--card);
                              border: 1px solid var(--rule); border-radius: 8px; }
figure { overflow-x: auto; }
details, .by-run { margin-top: 16px; }
summary { margin: 0; cursor: pointer; }
dl { display: grid; grid-template-columns: repeat(auto-fit, minmax(13em, 1fr)); gap: 12px;
     margin: 16px 0; }
dd { margin: 0; font-size: 20px; font-weight: 600; }
dt, th, figcaption, .note { color: var(--soft); font-weight: 400; }
.note { margin: 6px 0 0; }
.error { margin-bottom: 16px; border-left: 4px solid #d55e00; white-space: pre-wrap; }

table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: 5px 12px 5px 0; border-bottom: 1px solid var(--rule); text-align: left; }
pre { margin: 0; max-height: 16em; overflow-y: auto; white-space: pre-wrap; }
.completions :is(td, th):not(:first-child) { width: 6em; vertical-align: top; white-space: nowrap; }
figure td, figure th { white-space: nowrap; }
td:has(.bar) { width: 45%; }
.bar { height: 12px; border-radius: 2px; background: currentColor; }
.sources td:first-child { white-space: normal; }
.sources td:has(.bar) { width: 25%; }
.settings td:first-child { white-space: nowrap; vertical-align: top; }
.by-run table { table-layout: fixed; }
.by-run th { width: 12em; color: var(--ink); font-weight: 600; white-space: normal; }
.by-run th:first-child { width: 16em; }
.by-run td { vertical-align: top; }
.by-run td:first-child { color: var(--soft); }
.by-run td div { max-height: 9em; overflow-y: auto; white-space: pre-wrap; }
figcaption span { display: inline-block; margin-right: 20px; }
i { display: inline-block; width: 10px; height: 10px; margin-right: 6px; border-radius: 2px;
    background: currentColor; }
i.dashed { box-sizing: border-box; border: 2px dashed; background: none; }

svg { display: block; width: 100%; }
text { fill: var(--soft); font-size: 11px; }
.x { text-anchor: middle; }
.y { text-anchor: end; dominant-baseline: middle; }
.grid { stroke: var(--rule); }
polyline { fill: none; stroke: currentColor; stroke-width: 1.6; stroke-linejoin: round; }
.dashed polyline { stroke-dasharray: 5 3; }
.best { fill: none; stroke: currentColor; stroke-width: 2; }
polygon { fill: currentColor; opacity: 0.2; }
.dot { fill: currentColor; opacity: 0; stroke: transparent; stroke-width: 10; }
.dot.shown, .dot:hover { opacity: 1; }
)css";

}  // namespace sluice::train

"""The Jinja templates of the report. Each receives `title` and `sections`."""

# Rendered with autoescaping. `svg_images` maps a section's key to its base64-encoded plot.
HTML_TEMPLATE = """\
<!doctype html><html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<title>{{ title }}</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff; max-width: 64rem; margin: 2rem auto;
       padding: 0 1rem }
nav a { margin-right: 1rem; white-space: nowrap }
h2 { margin: 2.5rem 0 0 }
p { color: #555; overflow-wrap: anywhere }
section { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .7rem; border-bottom: 1px solid #ddd; text-align: right }
td { white-space: nowrap }
th { border-bottom: 2px solid #444; vertical-align: bottom }
:is(th, td):first-child, .prose :is(th, td) { text-align: left; vertical-align: top }
.prose td:last-child { white-space: pre-wrap; overflow-wrap: anywhere; text-align: start }
.prose tr:has(td:first-child:not(:empty)) { background: #f0f0f0 }
img { max-width: 100%; margin-top: 1rem }
</style>
<h1>{{ title }}</h1>
<nav>
{% for section in sections %}
<a href="#{{ section.key }}">{{ section.title }}</a>
{% endfor %}
</nav>
{% for section in sections %}
<section id="{{ section.key }}"><h2>{{ section.title }}</h2><p>{{ section.note }}</p>
<table{% if section.is_prose %} class="prose"{% endif %}>
{% for row in section.rows %}
{% set tag = "th" if loop.first else "td" %}
<tr>{% for cell in row %}<{{ tag }} dir="auto">{{ cell }}</{{ tag }}>{% endfor %}</tr>
{% endfor %}
</table>
{% if section.plot %}
<img alt="{{ section.plot.y_label }}, for each system" src="data:image/svg+xml;base64,{{ svg_images[section.key] }}">
{% endif %}
</section>
{% endfor %}
</html>
"""

MARKDOWN_TEMPLATE = """\
# {{ title | escape_markdown }}
{% for section in sections %}

## {{ section.title }}

{{ section.note | escape_markdown }}
{% if section.rows %}

{{ section | format_markdown_table }}
{% endif %}
{% if section.plot %}

![{{ section.title }}]({{ section.key }}.svg)
{% endif %}
{% endfor %}
"""

# `{{-` and `-}}` strip the spaces that separate Jinja's braces from LaTeX's.
LATEX_TEMPLATE = r"""\documentclass{article}
\usepackage[landscape,margin=2cm]{geometry}
\usepackage{booktabs,graphicx,iftex,longtable}
\iftutex\usepackage{fontspec}\else\usepackage[T1]{fontenc}\fi
\begin{document}
\section*{ {{- title | escape_latex -}} }
{% for section in sections %}
\subsection*{ {{- section.title -}} }
{{ section.note | escape_latex }}

{% if section.rows %}
{% if section.is_prose %}
\begin{longtable}{llp{0.7\linewidth}}
{% else %}
\begin{longtable}{l {{- "r" * (section.rows[0] | length - 1) -}} }
{% endif %}
\toprule
{% for row in section.rows %}
{{ row | map("escape_latex") | join(" & ") }} \\
{% if loop.first %}
\midrule\endhead
{% endif %}
{% endfor %}
\bottomrule
\end{longtable}
{% endif %}
{% if section.plot %}
\includegraphics[width=0.7\linewidth]{ {{- section.key }}.pdf}
{% endif %}
{% endfor %}
\end{document}
"""

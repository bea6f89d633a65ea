"""Draws the bar chart of docs/performance.md."""

_STYLE = """text { font: 14px system-ui, sans-serif; fill: #1f2328 } .title { font-weight: 600 }"""


def bars(title, rates):
    longest, height = max(rates.values()), 52 + 30 * len(rates)
    parts = [
        f'<rect width="720" height="{height}" rx="6" fill="#fff"/><text class="title" x="16" y="26">{title}</text>'
    ]
    for number, (name, rate) in enumerate(rates.items()):
        top, width = 42 + 30 * number, max(rate / longest * 400, 1)
        colour = "#1f6feb" if name.startswith("Stepworker") else "#8c959f"
        parts.append(
            f'<text x="232" y="{top + 15}" text-anchor="end">{name}</text>'
            f'<rect x="240" y="{top}" width="{width:.0f}" height="20" rx="2" fill="{colour}"/>'
            f'<text x="{248 + width:.0f}" y="{top + 15}">{rate:,.0f}</text>'
        )
    body = "\n".join(parts)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 {height}"><style>{_STYLE}</style>\n{body}\n</svg>\n'
    )

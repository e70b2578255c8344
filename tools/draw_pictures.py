"""Draw the built-in pictures, each with a question and a true answer, into the package."""

import itertools
import json
import math
from collections.abc import Callable
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

Drawn = tuple[Image.Image, str, str]  # the picture, the question and the answer

_SIZES = ((336, 336), (384, 288), (288, 384), (392, 280))
_COLOURS = {
    "red": (210, 40, 40),
    "green": (40, 150, 70),
    "blue": (40, 80, 200),
    "orange": (240, 140, 30),
    "purple": (130, 60, 170),
    "brown": (120, 75, 40),
    "pink": (235, 110, 170),
    "teal": (20, 140, 145),
}
_PAPERS = {
    "white": (252, 252, 252),
    "cream": (248, 238, 208),
    "light grey": (220, 222, 226),
    "pale blue": (208, 228, 248),
}
_CORNERS = {"triangle": 3, "square": 4, "pentagon": 5, "hexagon": 6, "circle": 64}
_PLACES = ("top left", "top right", "bottom left", "bottom right")
_GOODS = ("Apples", "Bread", "Coffee", "Rice", "Milk", "Paper", "Soap", "Tea", "Eggs", "Honey", "Salt", "Pens")
_TOWNS = ("Seoul", "Lima", "Oslo", "Cairo", "Perth", "Delhi", "Rome", "Busan", "Quito", "Accra")
_EVENTS = ("Book fair", "Jazz night", "Open day", "Chess club", "Film week", "Art market", "Fun run")
_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_DESCRIBE = ("Describe this image.", "What do you see in the picture?", "Can you describe this image in detail?")


def _listed(items: list[str]) -> str:
    return items[0] if len(items) == 1 else f"{', '.join(items[:-1])} and {items[-1]}"


def _a(words: str) -> str:
    return f"an {words}" if words[0] in "aeiou" else f"a {words}"


def _page(random: Random) -> tuple[Image.Image, ImageDraw.ImageDraw, str]:
    paper = random.choice(list(_PAPERS))
    image = Image.new("RGB", random.choice(_SIZES), _PAPERS[paper])
    return image, ImageDraw.Draw(image), paper


def _write(
    pen: ImageDraw.ImageDraw,
    place: tuple[float, float],
    text: str,
    size: int,
    *,
    fill: str = "black",
    anchor: str = "mm",
) -> None:
    pen.text(place, text, font=ImageFont.load_default(size), fill=fill, anchor=anchor)


def _clouds(random: Random, size: tuple[int, int]) -> Any:
    """Noise [height, width, 1] in 0..1, with detail at every scale as photographs have."""
    generator, total = np.random.default_rng(random.getrandbits(32)), np.zeros(size[::-1])
    for cells in (3, 6, 12, 24, 48, 96, 192):
        coarse = Image.fromarray(generator.random((cells, cells), dtype=np.float32))
        total += np.asarray(coarse.resize(size, Image.Resampling.BICUBIC)) / cells**0.6
    return ((total - total.min()) / np.ptp(total))[..., None]


def _blend(first: Any, second: Any, share: Any) -> Image.Image:
    return Image.fromarray((np.asarray(first) * (1 - share) + np.asarray(second) * share).astype(np.uint8))


def _photographed(image: Image.Image, random: Random) -> Image.Image:
    """Unevenly lit, and a little out of focus."""
    lit = _blend(image, (0, 0, 0), random.uniform(0.2, 0.5) * _clouds(random, image.size))
    return lit.filter(ImageFilter.GaussianBlur(random.uniform(0.3, 0.9)))


def _poster(random: Random) -> Drawn:
    image, pen, _ = _page(random)
    event, town, day, colour = (random.choice(list(items)) for items in (_EVENTS, _TOWNS, _DAYS, _COLOURS))
    time, price = f"{random.randint(9, 20)}:{random.choice(('00', '15', '30'))}", random.randint(2, 40)
    pen.rectangle((0, 0, image.width, image.height * 0.3), fill=_COLOURS[colour])
    _write(pen, (image.width / 2, image.height * 0.15), event.upper(), 36, fill="white")
    for index, line in enumerate((f"{day} at {time}", f"Town hall, {town}", f"Tickets ${price}")):
        _write(pen, (image.width / 2, image.height * (0.45 + 0.19 * index)), line, random.randint(20, 26))
    image = _photographed(image.rotate(random.uniform(-7, 7), Image.Resampling.BICUBIC, fillcolor="grey"), random)
    answer = (
        f'The poster has the heading "{event.upper()}" in white letters on {_a(colour)} band. The event is on {day} at '
        f"{time}, in the town hall of {town}. A ticket costs ${price}."
    )
    return image, random.choice(("What does this poster say?", "When and where is the event?")), answer


def _receipt(random: Random) -> Drawn:
    image, pen, _ = _page(random)
    prices = {name: random.randint(60, 1900) / 100 for name in random.sample(_GOODS, random.randint(3, 6))}
    shop, total = f"{random.choice(_TOWNS)} Market", sum(prices.values())
    _write(pen, (image.width / 2, 26), shop, 24)
    for index, (name, price) in enumerate([*prices.items(), ("TOTAL", total)]):
        top = 64 + 30 * index
        pen.line((20, top - 15, image.width - 20, top - 15), fill="grey")
        _write(pen, (28, top), name, 18, anchor="lm")
        _write(pen, (image.width - 28, top), f"{price:.2f}", 18, anchor="rm")
    lines = _listed([f"{name.lower()} for {price:.2f}" for name, price in prices.items()])
    answer = f"This is a receipt from {shop}. It lists {len(prices)} items: {lines}. The total comes to {total:.2f}."
    return image, random.choice(("What was bought, and what is the total?", "Read this document.")), answer


def _bar_chart(random: Random) -> Drawn:
    image, pen, _ = _page(random)
    count, title = random.randint(3, 5), f"{random.choice(_GOODS)} sold"
    values = dict(zip(random.sample(_TOWNS, count), random.sample(range(10, 100), count), strict=True))
    step, floor = (image.width - 40) / count, image.height - 34
    _write(pen, (image.width / 2, 20), title, 20)
    pen.line((20, 40, 20, floor, image.width - 20, floor), fill="black", width=2)
    for index, (name, colour) in enumerate(zip(values, random.sample(list(_COLOURS), count), strict=True)):
        middle, top = 20 + step * (index + 0.5), floor - values[name] * (floor - 60) / 100
        pen.rectangle((middle - step / 3, top, middle + step / 3, floor), fill=_COLOURS[colour])
        _write(pen, (middle, top - 10), str(values[name]), 15)
        _write(pen, (middle, floor + 14), name, 15)
    low, *_, high = sorted(values, key=values.__getitem__)
    answer = (
        f'The bar chart is titled "{title}" and compares {_listed(list(values))}. {high} has the tallest bar, at '
        f"{values[high]}. {low} has the shortest, at {values[low]}, which is {values[high] - values[low]} less."
    )
    return image, random.choice(("What does this chart show?", "Which bar is the tallest?")), answer


def _line_chart(random: Random) -> Drawn:
    image, pen, _ = _page(random)
    colour, title = random.choice(list(_COLOURS)), f"Visitors to {random.choice(_TOWNS)}"
    year, values, floor = random.randint(1990, 2018), random.sample(range(5, 95), 6), image.height - 34
    points = [(36 + i * (image.width - 72) / 5, floor - value * (floor - 56) / 100) for i, value in enumerate(values)]
    _write(pen, (image.width / 2, 20), title, 20)
    for top in range(floor, 50, -40):
        pen.line((16, top, image.width - 16, top), fill="silver")
    pen.line(points, fill=_COLOURS[colour], width=4, joint="curve")
    for index, (x, y) in enumerate(points):
        _write(pen, (x, y - 12), str(values[index]), 14)
        _write(pen, (x, floor + 14), str(year + index), 14)
    answer = (
        f'The graph, "{title}", has one {colour} line that runs from {year} to {year + 5}. It starts at {values[0]} '
        f"and ends {'higher' if values[-1] > values[0] else 'lower'}, at {values[-1]}. Its peak is {max(values)}, in "
        f"{year + values.index(max(values))}."
    )
    return image, random.choice(("Describe the trend in this graph.", "In which year is the peak?")), answer


def _shapes(random: Random) -> Drawn:
    image, pen, paper = _page(random)
    found = []
    for place in sorted(random.sample(range(4), random.randint(2, 4))):
        colour, shape = random.choice(list(_COLOURS)), random.choice(list(_CORNERS))
        x = image.width * (0.25 + place % 2 / 2) + random.uniform(-10, 10)
        y = image.height * (0.25 + place // 2 / 2) + random.uniform(-10, 10)
        pen.regular_polygon((x, y, random.uniform(30, 60)), _CORNERS[shape], fill=_COLOURS[colour])
        found.append(f"{_a(colour)} {shape} at the {_PLACES[place]}")
    answer = (
        f"There are {len(found)} shapes on {_a(paper)} background. They are {_listed(found)}. None of them overlap."
    )
    return image, random.choice(("How many shapes are there, and where?", *_DESCRIBE)), answer


def _texture(random: Random) -> Drawn:
    size, period = random.choice(_SIZES), random.uniform(5, 16)
    colour, paper = random.choice(list(_COLOURS)), random.choice(list(_PAPERS))
    (y, x), noise = np.indices(size[::-1])[..., None] / period, _clouds(random, size)
    patterns = {
        "wavy stripes, like the grain of wood": np.sin(x + 5 * noise) / 2 + 0.5,
        "a checked pattern, like a tablecloth": ((np.sin(x / 2) > 0) * 1.0 + (np.sin(y / 2) > 0)) / 2,
        "rings around one point, like ripples": np.sin(np.hypot(x - x.mean(), y - y.mean()) + 4 * noise) / 2 + 0.5,
        "cloudy patches, like marble": noise,
        "rows of dots, like printed fabric": (np.sin(x) + np.sin(y) > 1) * 1.0,
    }
    name = random.choice(list(patterns))
    image = _photographed(_blend(_PAPERS[paper], _COLOURS[colour], patterns[name]), random)
    answer = (
        f"The image is a close view of a surface with {name}. Its main colours are {colour} and {paper}. "
        "The pattern fills the frame, and there are no objects, people or text."
    )
    return image, random.choice(("What kind of pattern is this?", *_DESCRIBE)), answer


def _landscape(random: Random) -> Drawn:
    width, height = size = random.choice(_SIZES)
    skies = {
        "by day": ((70, 130, 220), "sun"),
        "at sunset": ((240, 120, 60), "sun"),
        "at night": ((10, 15, 50), "moon"),
    }
    grounds = {"green grass": (60, 140, 60), "sand": (215, 185, 120), "snow": (235, 240, 248)}
    time, ground, colour = (random.choice(list(items)) for items in (skies, grounds, _COLOURS))
    (sky, light), horizon = skies[time], height * random.uniform(0.55, 0.68)
    image = _blend(sky, (255, 255, 255), 0.6 * _clouds(random, size) ** 2)
    pen = ImageDraw.Draw(image)
    x = random.uniform(40, width - 40)
    pen.ellipse((x - 20, 20, x + 20, 60), fill="gold" if light == "sun" else "ivory")
    ridge = [(x, horizon - random.uniform(15, 85)) for x in range(0, width + 48, 48)]
    pen.polygon([(0, horizon), *ridge, (width, horizon)], fill=(105, 110, 130))
    pen.rectangle((0, horizon, width, height), fill=grounds[ground])
    side, trees = random.choice(("left", "right")), random.randint(2, 4)
    x, y = width * (0.22 if side == "left" else 0.78), horizon + 55
    pen.rectangle((x - 40, y - 55, x + 40, y), fill=_COLOURS[colour])
    pen.polygon([(x - 50, y - 55), (x, y - 95), (x + 50, y - 55)], fill=(70, 45, 40))
    pen.rectangle((x - 28, y - 34, x - 8, y), fill=(50, 35, 25))
    pen.rectangle((x + 6, y - 40, x + 28, y - 20), fill="lightyellow", outline="black")
    for index in range(trees):
        x, y = width * ((0.55 if side == "left" else 0.08) + 0.125 * index), horizon + random.uniform(25, 75)
        pen.rectangle((x - 4, y - 22, x + 4, y), fill=(90, 60, 35))
        pen.polygon([(x - 19, y - 18), (x, y - 85), (x + 19, y - 18)], fill=(20, random.randint(70, 110), 40))
    answer = (
        f"This is a drawing of a landscape {time}. On the {side} stands {_a(colour)} house with a dark roof, a door "
        f"and a window, and {trees} pine trees grow on the other side. The ground is covered in {ground}. "
        f"Behind are grey mountains, with the {light} in the sky above them."
    )
    return _photographed(image, random), random.choice(_DESCRIBE), answer


def _clock(random: Random) -> Drawn:
    size, colour = random.choice(_SIZES), random.choice(list(_COLOURS))
    image = _blend(_COLOURS[colour], (255, 255, 255), 0.5 * _clouds(random, size))
    pen, (x, y), radius = ImageDraw.Draw(image), (size[0] / 2, size[1] / 2), random.uniform(95, 130)
    hour, minute = random.randint(1, 12), 5 * random.randrange(12)

    def towards(turn: float, share: float) -> tuple[float, float]:
        return x + share * radius * math.sin(math.tau * turn), y - share * radius * math.cos(math.tau * turn)

    pen.ellipse((x - radius, y - radius, x + radius, y + radius), fill="white", outline="black", width=6)
    for number in range(1, 13):
        _write(pen, towards(number / 12, 0.8), str(number), 20)
    pen.line([(x, y), towards((hour + minute / 60) / 12, 0.45)], fill="black", width=7)
    pen.line([(x, y), towards(minute / 60, 0.68)], fill="black", width=4)
    answer = (
        f"A round clock with a white face and black numbers hangs on {_a(colour)} wall. Its long hand points at the "
        f"{minute // 5 or 12}. The time is {hour}:{minute:02}."
    )
    return _photographed(image, random), random.choice(("What time is it?", *_DESCRIBE)), answer


_KINDS: tuple[Callable[[Random], Drawn], ...] = (
    *(_landscape, _poster, _bar_chart, _texture),
    *(_shapes, _receipt, _clock, _line_chart),
)


def drawn_chats(count: int, seed: int) -> list[Drawn]:
    """Every kind in turn, so that even a few pictures differ widely."""
    random = Random(seed)
    return [draw(random) for draw in itertools.islice(itertools.cycle(_KINDS), count)]


if __name__ == "__main__":
    folder = Path(__file__).parent.parent / "src" / "rbln_quant" / "data" / "pictures"
    folder.mkdir(exist_ok=True)
    with (folder / "chats.jsonl").open("w") as chats:
        for number, (picture, question, answer) in enumerate(drawn_chats(16, seed=0)):
            picture.save(folder / f"{number:02}.png", optimize=True)
            print(json.dumps({"image": f"{number:02}.png", "question": question, "answer": answer}), file=chats)

"""Star ratings from four types of reader, with a known hierarchy of tags. Run it to write the files in examples/."""

import numpy as np
import pandas as pd

import zipfact as zf

# The types that like the books of each tag.
LIKED_BY = {"fiction": (0, 1, 2), "mystery": (0, 1), "noir": (0,), "romance": (2,), "science": (3,)}
EDGES = {("fiction", "mystery"), ("fiction", "romance"), ("mystery", "noir")}
LIKE, DISLIKE = (0.01, 0.01, 0.04, 0.34, 0.6), (0.5, 0.34, 0.12, 0.03, 0.01)


def tables(users=240, books_per_tag=8, density=0.7, seed=0):
    """The ratings, the books, and each reader's mixture."""
    rng = np.random.default_rng(seed)
    tags = np.repeat(list(LIKED_BY), books_per_tag)
    answers = np.array([[LIKE if kind in LIKED_BY[tag] else DISLIKE for kind in range(4)] for tag in tags])
    mixtures = rng.dirichlet(np.full(4, 0.1), users)
    stars = 1 + rng.multinomial(1, np.einsum("ud,idz->uiz", mixtures, answers)).argmax(axis=2)
    rows, columns = np.nonzero(rng.random(stars.shape) < density)
    titles = [f"{tag.title()} {1 + place % books_per_tag}" for place, tag in enumerate(tags)]
    books = pd.DataFrame({"item": [f"b{place}" for place in range(len(tags))], "title": titles, "tags": tags})
    ratings = {"user": [f"u{row}" for row in rows], "item": books["item"].to_numpy()[columns]}
    return pd.DataFrame({**ratings, "rating": stars[rows, columns]}), books, mixtures


def planted_fit(tags=None, **options):
    """`tags` maps the books' planted tags to those that the fit is to see."""
    ratings, books, _ = tables()
    counts = zf.Counts.from_frame(ratings, items=books.assign(tags=tags(books["tags"]) if tags else books["tags"]))
    return zf.fit(zf.models.NNM(factors=4), counts, **options)


if __name__ == "__main__":
    for name, table in zip(("ratings", "books"), tables(users=120, books_per_tag=6), strict=False):
        table.to_csv(f"examples/{name}.csv", index=False)

"""Saves each of a table of tiny checkpoints once, with its reference."""

import functools

from harness import oracle, tiny, with_images


class Checkpoints:
    """Each value of `table` holds arguments of save_model. Its `edit` is called on the folder."""

    def __init__(self, table, tmp_path_factory):
        self.table = table
        self.folder = functools.cache(lambda name: self.save(name, tmp_path_factory.mktemp(name)))
        self.reference = functools.cache(self.load_reference)

    def save(self, name, folder):
        settings = dict(self.table[name])
        edit = settings.pop("edit", None)
        sees_images = settings["family"] in with_images.TOWERS
        (with_images if sees_images else tiny).save_model(folder, **settings)
        if edit:
            edit(folder)
        return folder

    def load_reference(self, name):
        sees_images = self.table[name]["family"] in with_images.TOWERS
        return (with_images if sees_images else oracle).load_reference(self.folder(name))

    def check(self, name, where):
        return oracle.check(self.folder(name), where, self.reference(name))

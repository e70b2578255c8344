"""The records of a data file, as the commands read them."""

from rbln_quant.data.sources import load_records, locate
from rbln_quant.options.groups import HubOptions


def read_records(data, column=None):
    return load_records(locate(data, column, HubOptions()), length=64, count=16).records

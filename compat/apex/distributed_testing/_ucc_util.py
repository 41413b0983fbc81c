from apex.transformer._ucc_util import HAS_UCC

from apex._probing import importing_getattr

__getattr__ = importing_getattr(__name__)

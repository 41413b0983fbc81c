from apex.amp.lists import functional_overrides, tensor_overrides, torch_overrides

from tdformer.world.learned.material import Material, Spaces
fit_learned=None

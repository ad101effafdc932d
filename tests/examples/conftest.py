def pytest_addoption(parser):
    parser.addoption("--real-model", action="store_true", help="also test the embedding example on its real model")

from tercet.core.config import EngineConfig
from tercet.frontend.batch.fingerprint import model_digest


def test_a_folder_of_sentence_transformers_that_generates_has_the_digest_of_its_model_alone(tmp_path):
    def digest(**options):
        return model_digest(EngineConfig(model=str(tmp_path), **options))

    (tmp_path / "config.json").write_text("{}")
    alone = digest()
    (tmp_path / "modules.json").write_text("[]")
    assert digest(convert="none") == alone
    assert len({alone, digest(), digest(convert="embed")}) == 3

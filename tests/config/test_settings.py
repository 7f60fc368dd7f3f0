import pytest

from speechmc import Autoregressive, PaperFilter, Settings, compose_settings
from speechmc.errors import SettingsError


def test_overrides_compose_to_equal_dataclasses():
    assert compose_settings(["seed=0"]) == compose_settings() == Settings()
    overrides = ["sampler=ar", "sampler.chains=32", "filter=paper", "filter.particles=4096", "max_attenuation_db=12"]
    expected = Settings(sampler=Autoregressive(chains=32), filter=PaperFilter(particles=4096), max_attenuation_db=12)
    assert compose_settings(overrides) == expected


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("sampler.chanes=2", "no setting sampler.chanes"),
        ("+extra=1", "no setting extra"),
        ("sampler=unknown", "choices are ar, collapsed, ml, paper"),
        ("sampler.chains=many", "sampler.chains"),
        ("sampler.chains=0", "sampler.chains must be an integer from 1 to 1,024"),
        ("filter.particles=99999999", "filter.particles must be"),
        ("max_attenuation_db=nan", "max_attenuation_db must be"),
        ("device=gpu", "device must be"),
        ("output_format=mp3", "one of float, pcm16, flac"),
        ("sampler=null", "sampler"),
        ("without=[unknown_stage]", "without must be"),
        ("seed=1,2", "seed=1,2"),
    ],
)
def test_invalid_override_error_names_the_setting(override, message):
    with pytest.raises(SettingsError, match=message):
        compose_settings([override])

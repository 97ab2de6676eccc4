"""The `mm-fsdp-ops` command. A command imports torch only once it runs, so that help and `doctor` work without it."""

import sys

import click

from mm_fsdp_ops import __version__
from mm_fsdp_ops.cli.bench import bench
from mm_fsdp_ops.cli.doctor import doctor
from mm_fsdp_ops.cli.fit import fit
from mm_fsdp_ops.cli.output import say
from mm_fsdp_ops.cli.plan import plan
from mm_fsdp_ops.cli.run import run
from mm_fsdp_ops.cli.verify import verify
from mm_fsdp_ops.core.errors import InputError, MMError


@click.group(
    commands=[doctor, verify, run, bench, plan, fit],
    invoke_without_command=True,
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 110},
)
@click.version_option(__version__, prog_name="mm_fsdp_ops")
@click.pass_context
def commands(context: click.Context) -> None:
    """Exact attention for transformers on Ascend NPUs, GPUs and CPUs.

    Exit status: 0 on success, 1 if a check failed or this machine cannot do what was asked, 2 for bad input.
    """
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


def main(arguments: list[str] | None = None) -> None:
    try:
        sys.exit(commands.main(arguments, "mm-fsdp-ops", standalone_mode=False))
    except click.Abort:
        sys.exit(130)
    except (click.ClickException, MMError) as error:
        message = error.format_message() if isinstance(error, click.ClickException) else str(error)
        say(" ".join(["error:", *message.split()]), err=True)
        sys.exit(2 if isinstance(error, click.UsageError | InputError) else 1)

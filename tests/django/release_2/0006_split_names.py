from django.db import migrations


def split(apps, schema_editor):
    """It loses every word after the second."""
    comments = apps.get_model("django_comments", "Comment").objects.order_by("id")
    for start in range(0, comments.count(), 20):
        batch = list(comments[start : start + 20])
        for comment in batch:
            comment.first_name, comment.last_name = comment.user_name.split()[:2]
        comments.bulk_update(batch, ["first_name", "last_name"])


class Migration(migrations.Migration):
    atomic = False
    dependencies = (("django_comments", "0005_name_parts"),)
    operations = (migrations.RunPython(split),)

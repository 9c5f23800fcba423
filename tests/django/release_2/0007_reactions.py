from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = (("django_comments", "0006_split_names"),)
    operations = (
        migrations.RemoveField("comment", "user_name"),
        migrations.CreateModel(
            "Reaction",
            [
                ("id", models.AutoField(primary_key=True)),
                ("comment", models.ForeignKey("django_comments.Comment", models.CASCADE)),
                ("emoji", models.CharField(max_length=8)),
            ],
        ),
    )
